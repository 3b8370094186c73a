# Inside a fresh network namespace: a machine in a second one joins over a virtual cable, and finds
# its coordinator again at another address. The arguments are the coordinator's command.
set -eu
PATH=$PATH:/usr/sbin
await() { until grep -qs "$1" "$2"; do sleep 0.1; done; }
mkfifo code
unshare --net sh -ec '
    ip link add name far type veth peer name near netns $PPID
    ip address add 10.7.0.2/24 dev far
    ip link set far up
    echo plugged
    read -r line <code
    exec "$0" ${line#partita } --name far --threads 1 --device cpu' "$1" >machine.log 2>&1 &
machine=$!
trap 'kill -s KILL $machine $coordinator' EXIT
await plugged machine.log
ip link set near up

for address in 10.7.0.1 10.7.0.9; do
    ip address flush dev near
    ip address add $address/24 dev near
    if [ $address = 10.7.0.1 ]; then invite=--invite; else invite=; fi
    "$@" $invite >$address.log 2>&1 &
    coordinator=$!
    if [ "$invite" ]; then
        await 'partita join' $address.log
        grep 'partita join' $address.log >code
    fi
    await 'rank far holds' $address.log
    [ -z "$invite" ] || { kill $coordinator && wait $coordinator; }
done
cat machine.log
