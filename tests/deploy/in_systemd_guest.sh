#!/usr/bin/env bash
# Runs at each boot of check_systemd.sh's guest. One job goes through a stop of
# the agent's unit, a reboot and a power cut. It is tiny, since the processor is emulated.
set -Eeuo pipefail
trap 'journalctl --no-pager -n 40 -u "lockstep-*"' ERR

submit() {
  lockstep submit /usr/share/lockstep/examples/tiny.yaml --set data.train=/srv/lockstep/docs \
    --set 'training={steps: 200, global_batch_size: 2}' --set data.sequence_length=8 \
    --set evaluation.max_sequences=2 --set checkpoint.every_steps=15 \
    --set "output_dir=/srv/lockstep/$1"
}
status() { lockstep status "$(cat /root/job)" --json | jq -r "$1"; }
await() {
  SECONDS=0
  until [[ $(status "$1") == true ]]; do
    ((SECONDS < 600))
    sleep 1
  done
}
await_progress() { await ".state == \"RUNNING\" and .step > $(status .step) + $1"; }
report() { echo "$1: $(status '"\(.state) at step \(.step), saved at \(.checkpoint_step), \(.restarts) restarts"')"; }

as() { runuser -u "$1" -- "${@:2}"; }
refused() { if as "$@" >/dev/null 2>/root/said; then return 1; else grep -q "group lockstep\|Permission denied" /root/said; fi; }
http_status() {
  # shellcheck disable=SC2016
  as "$1" bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0"
    printf "GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n" "$1" >&3; read -r _ code _ <&3; echo "$code"' "$2" "$3"
}
check_other_users() {
  useradd ann
  useradd prometheus
  refused ann lockstep jobs
  refused ann lockstep cancel "$(cat /root/job)"
  refused ann cat /srv/lockstep/disturbed/metrics.jsonl
  refused ann cat /var/lib/lockstep/lockstep.db
  refused ann ls /var/cache/lockstep-agent
  [[ $(http_status ann 7421 /api/jobs) == 403 ]]
  [[ $(http_status prometheus 7421 /metrics) == 200 && $(http_status prometheus 7422 /metrics) == 200 ]]
  usermod --append --groups lockstep ann
  as ann lockstep logs "$(cat /root/job)" >/dev/null
  as ann cat /srv/lockstep/disturbed/metrics.jsonl >/dev/null
  [[ $(http_status ann 7421 /api/jobs) == 200 ]]
  echo "Another user is refused until they join the group, and Prometheus scrapes both services."
}

echo >>/root/boots
case $(wc -l </root/boots) in
  1)
    dpkg --install /root/lockstep.deb >/dev/null
    systemctl enable --now lockstep-coordinator lockstep-agent
    systemctl --version | sed -n 1p
    cp -r /usr/share/doc/lockstep/docs /srv/lockstep
    submit disturbed >/root/job
    await_progress 20
    systemctl stop lockstep-agent
    await '.state == "QUEUED" and .checkpoint_step == .step and .restarts == 0'
    report "With the agent's unit stopped"
    lockstep pause "$(cat /root/job)"
    systemctl start lockstep-agent
    check_other_users
    lockstep resume "$(cat /root/job)"
    await_progress 20
    report "Before the reboot"
    systemctl reboot
    sleep infinity
    ;;
  2)
    await_progress 20
    await '.restarts == 0'
    report "Before the power cut"
    sync /root/boots
    echo b >/proc/sysrq-trigger
    sleep infinity
    ;;
  3)
    lockstep wait "$(cat /root/job)"
    report "At the end"
    lockstep wait "$(submit undisturbed)"
    cd /srv/lockstep
    cmp {,un}disturbed/model/model.safetensors
    cmp <(jq .loss disturbed/metrics.jsonl) <(jq .loss undisturbed/metrics.jsonl)
    for unit in lockstep-coordinator lockstep-agent; do
      restarts=$(systemctl show --value -p NRestarts "$unit")
      echo "systemd restarted $unit $restarts times."
      ((restarts == 0)) || { journalctl --no-pager -b -u "$unit" | head -n 40 && false; }
    done
    echo "Passed: the job ended with an undisturbed run's losses and weights."
    ;;
esac
