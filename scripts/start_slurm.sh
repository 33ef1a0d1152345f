#!/usr/bin/env bash
# Start a one-node Slurm on loopback for the tests, as root, with Debian's slurm-wlm and munge.
# It prints the line that points Slurm's commands at it:  eval "$(scripts/start_slurm.sh)"
# Stop it with:  scontrol shutdown; kill "$(cat "$(dirname "$SLURM_CONF")/munge.pid")"
set -euo pipefail

home=$(mktemp -d)
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
node=$(hostname -s)
read -r controller_port node_port < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]))')

(umask 077 && head -c 1024 /dev/urandom >"$home/munge.key")
munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
  --log-file="$home/munge.log" --seed-file="$home/munge.seed" >&2

cat >"$home/slurm.conf" <<CONF
ClusterName=pad
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=pad-test Nodes=$node Default=YES State=UP
CONF

export SLURM_CONF=$home/slurm.conf
slurmctld >&2
slurmd -N "$node" >&2
for _ in $(seq 60); do
  if [ "$(sinfo --noheader --format=%t)" = idle ]; then
    echo "export SLURM_CONF=$SLURM_CONF"
    exit 0
  fi
  sleep 1
done
cat "$home"/*.log >&2
exit 1
