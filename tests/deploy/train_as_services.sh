#!/usr/bin/env bash
# Runs inside check_deb.sh's root: each unit's command, as its user and with its options.
set -euo pipefail

services=()
start() {
  local unit=/usr/lib/systemd/system/lockstep-$1.service user
  user=$(sed -n 's/^User=//p' "$unit")
  install -d -o "$user" -m 700 "/var/cache/lockstep-$1" "${@:2}"
  env -i PATH="$PATH" XDG_CACHE_HOME="/var/cache/lockstep-$1" \
    setpriv --reuid "$user" --regid "$user" --init-groups --no-new-privs \
    sh -ac "umask $(sed -n 's/^UMask=//p' "$unit"); . /etc/default/lockstep-$1
      exec $(sed -n 's/^ExecStart=//p' "$unit")" &
  services+=($!)
}

start_both() {
  start coordinator /var/lib/lockstep
  start agent
  SECONDS=0
  until lockstep nodes 2>/dev/null | grep -q ready; do
    ((SECONDS < 120))
    sleep 0.2
  done
  lockstep doctor
}

start_both

cd /srv/lockstep
cp -r /usr/share/doc/lockstep/docs .
printf 'text\nA table is read by a program of its own.\n' >docs/rows.csv
submit() {
  lockstep submit /usr/share/lockstep/examples/tiny.yaml --set data.train=docs \
    --set resources.workers=1 --set training.steps=60 "$@"
}
lockstep wait "$(submit --set output_dir=out)"

# Now as the manual sets up a cluster.
kill "${services[@]}"
for service in "${services[@]}"; do wait "$service"; done
sed -n '/^sudo lockstep credentials/,/^```/s/^sudo //p' docs/deployment.md | bash -eux
sed -i '/^# For a cluster/,/^$/s/^#LOCKSTEP/LOCKSTEP/' /etc/default/lockstep-*
echo "127.0.0.1 head.example.org" >>/etc/hosts
export LOCKSTEP_CA_FILE=/etc/lockstep/ca.pem
export LOCKSTEP_TOKEN_FILE=/etc/lockstep/coordinator/submitter.token
start_both
# The coordinator's user must be able to read what the agent's wrote.
lockstep wait "$(submit --set output_dir=tuned --set model.preset= --set model.path=out/model)"
lockstep sample tuned/model --prompt "The " --max-tokens 20
for secret in /var/lib/lockstep/lockstep.db "$LOCKSTEP_TOKEN_FILE"; do
  test -r "$secret"
  if setpriv --reuid lockstep --regid lockstep --init-groups test -r "$secret"; then
    echo "Workers can read $secret." >&2
    exit 1
  fi
done
