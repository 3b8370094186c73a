apiVersion: v1
kind: Service
metadata:
  name: partita
spec:
  selector: {app.kubernetes.io/name: partita}
  ports:
    - {name: http, port: 8080}
---
# Holds the downloaded model.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: partita
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: partita
spec:
  # A rank serves one coordinator at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: partita}
  template:
    metadata:
      labels: {app.kubernetes.io/name: partita}
    spec:
      automountServiceAccountToken: false
      # It finishes the requests in progress.
      terminationGracePeriodSeconds: 300
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: coordinator
          image: partita:0.1.0
          args: [serve, --cluster, /etc/partita/cluster.toml, --listen, "0.0.0.0:8080"]
          # PARTITA_API_KEY and HF_TOKEN
          envFrom:
            - secretRef: {name: partita-env, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {cpu: "4", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # Not /health, which fails while the model loads or ranks are missing. No restart mends that.
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: cluster, mountPath: /etc/partita, readOnly: true}
            - {name: keys, mountPath: /run/partita, readOnly: true}
            - {name: home, mountPath: /var/lib/partita}
      volumes:
        - name: cluster
          configMap: {name: partita}
        - name: keys
          secret: {secretName: partita-keys}
        - name: home
          persistentVolumeClaim: {claimName: partita}
