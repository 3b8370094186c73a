# Inside a fresh network namespace: starts a rank in a second one, at the far end of a virtual
# cable, and runs the coordinator's command, which is the arguments.
set -eu
PATH=$PATH:/usr/sbin
mkfifo listening
unshare --net sh -ec '
    ip link add name far type veth peer name near netns $PPID
    ip address add 10.7.0.2/24 dev far
    ip link set far up
    exec "$0" rank --listen 10.7.0.2:7400 --keys keys.pem --threads 1' "$1" >listening &
trap "kill $!" EXIT
read -r _ <listening
ip address add 10.7.0.1/24 dev near
ip link set near up
"$@"
