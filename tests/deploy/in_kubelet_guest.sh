#!/usr/bin/env bash
# Runs in check_kubelet.sh's guest: starts a Kubernetes of one node, installs the
# chart, and deletes an agent's pod and the coordinator's under a user's job.
set -Eeuo pipefail
trap 'kubectl get pods,events; kubectl logs --tail 20 -l app.kubernetes.io/name=lockstep; tail -n 8 /root/*.log' ERR
cd /root

await() {
  SECONDS=0
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < 600))
    for daemon in "${daemons[@]}"; do kill -0 "$daemon"; done
    sleep 5
  done
}
start() {
  "$@" >"$1.log" 2>&1 &
  daemons+=($!)
}

start_kubernetes() {
  modprobe --all br_netfilter nf_conntrack
  ip link add node type bridge
  ip address add 10.77.0.1/24 dev node
  ip link set node up
  ip route add default dev node
  mkdir -p /etc/cni/net.d
  echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isGateway": true,
    "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24",
    "routes": [{"dst": "0.0.0.0/0"}]}}]}' >/etc/cni/net.d/pods.conflist
  containerd config default |
    sed 's|sandbox_image = .*|sandbox_image = "localhost/pause:check"|; s|/opt/cni/bin|/usr/lib/cni|' \
      >/etc/containerd/config.toml
  systemctl restart containerd
  for image in *.tar; do ctr -n k8s.io images import "$image" >/dev/null; done

  local token config=--kubeconfig=/root/.kube/config
  token=$(openssl rand -hex 16)
  echo "$token,admin,1,system:masters" >tokens.csv
  openssl genrsa -out accounts.key 2048
  {
    kubectl config set-cluster own --server=https://127.0.0.1:6443 --insecure-skip-tls-verify
    kubectl config set-credentials own "--token=$token"
    kubectl config set-context own --cluster=own --user=own
    kubectl config use-context own
  } >/dev/null
  start etcd --unsafe-no-fsync
  start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.77.0.1 \
    --token-auth-file=tokens.csv --service-account-{key,signing-key}-file=accounts.key \
    --service-account-issuer=https://localhost --service-cluster-ip-range=10.96.0.0/24
  await kubectl get --raw=/readyz
  start kube-controller-manager "$config" --leader-elect=false
  start kube-scheduler "$config" --leader-elect=false
  start kube-proxy "$config" --conntrack-max-per-core=0
  start kubelet "$config" --node-ip=10.77.0.1 --cluster-dns=10.77.0.1 --cluster-domain=cluster.local \
    --container-runtime-endpoint=unix:///run/containerd/containerd.sock
  await kubectl wait --for=condition=Ready node/guest
  kubectl get nodes
}

# add_volume NAME MODE SIZE
add_volume() {
  install -d -o 7420 -g 7420 "/volumes/$1"
  kubectl create -f - <<<"{apiVersion: v1, kind: PersistentVolume, metadata: {name: $1},
    spec: {accessModes: [$2], capacity: {storage: $3}, hostPath: {path: /volumes/$1}}}"
}

install_chart() {
  kubectl label namespace default pod-security.kubernetes.io/enforce=restricted
  add_volume shared ReadWriteMany 1Ti
  add_volume state ReadWriteOnce 10Gi
  kubectl create secret generic users "--from-literal=trainer.token=$(openssl rand -hex 32)"
  helm install lockstep chart --set image.repository=localhost/lockstep,image.tag=check \
    --set agent.replicas=2,agent.gpus=0,agent.resources.requests.cpu=100m,agent.resources.requests.memory=256Mi \
    --set credentials.usersSecret=users,policy.default.max_priority=0 >/dev/null
  local address
  address=$(kubectl get service lockstep-coordinator -o 'jsonpath={.spec.clusterIP}')
  start dnsmasq --no-daemon --no-resolv --local=/#/ "--host-record=lockstep-coordinator.default.svc.cluster.local,$address"
  await kubectl wait --for=condition=Ready pod/lockstep-{coordinator-0,agent-0,agent-1}
  kubectl get pods
}

lockstep() { kubectl exec lockstep-coordinator-0 -- lockstep "$@" --token-file /etc/lockstep/users/trainer.token; }
submit() {
  lockstep submit /usr/share/lockstep/examples/tiny.yaml --set data.train=/shared/notes.txt \
    --set 'training={steps: 150, global_batch_size: 2}' --set data.sequence_length=8 \
    --set evaluation.max_sequences=2 --set resources.threads=1 --set "output_dir=/shared/$1" "${@:2}"
}
has() { lockstep status "$job" --json | jq -e "$1"; }

start_kubernetes
install_chart
cat /usr/share/common-licenses/GPL-3 >/volumes/shared/notes.txt
[[ $(submit urgent --set resources.priority=1 2>&1 || true) == *policy* ]]
job=$(submit disturbed)
await has '.step > 10 and .owner == "trainer"'
kubectl delete pod lockstep-agent-1
await has '.state == "RUNNING" and .attempt == 2'
kubectl delete pod lockstep-coordinator-0
await has '.state == "SUCCEEDED"'
has '.restarts == 0' >/dev/null
lockstep status "$job"
lockstep wait "$(submit undisturbed)"
cmp /volumes/shared/{,un}disturbed/model/model.safetensors
echo "Passed: the job ended with an undisturbed run's weights."
