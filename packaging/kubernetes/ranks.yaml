# Gives each rank the name by which cluster-configs/kubernetes.toml calls it.
apiVersion: v1
kind: Service
metadata:
  name: partita-rank
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: partita-rank}
  ports:
    - {name: quic, port: 7400, protocol: UDP}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: partita-rank
spec:
  serviceName: partita-rank
  replicas: 3
  podManagementPolicy: Parallel
  # In an upgrade, a rank gets this long to take its work back before the next one goes.
  minReadySeconds: 60
  selector:
    matchLabels: {app.kubernetes.io/name: partita-rank}
  template:
    metadata:
      labels: {app.kubernetes.io/name: partita-rank}
    spec:
      automountServiceAccountToken: false
      # A rank hands over its work before it goes.
      terminationGracePeriodSeconds: 300
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: partita-rank}
      containers:
        - name: rank
          image: partita:0.1.0
          args: [rank, --listen, "0.0.0.0:7400", --keys, /run/partita/keys.pem]
          ports:
            - {name: quic, containerPort: 7400, protocol: UDP}
          # A rank sizes itself by these. For a GPU, add a limit such as nvidia.com/gpu: 1.
          resources:
            limits: {cpu: "8", memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            exec:
              command: [partita, ping, --keys, /run/partita/keys.pem]
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [partita, ping, --keys, /run/partita/keys.pem]
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: keys, mountPath: /run/partita, readOnly: true}
            - {name: home, mountPath: /var/lib/partita}
      volumes:
        - name: keys
          secret: {secretName: partita-keys}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 70Gi}
