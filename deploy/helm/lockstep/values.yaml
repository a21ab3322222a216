# Build it from deploy/Dockerfile, and push it to a registry of yours.
image:
  repository: lockstep
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

credentials:
  # A Secret with the six files of `lockstep credentials`. If there is none the chart makes
  # one, and keeps it across upgrades. Tools that only render the chart, such as Argo CD,
  # would make a new one each time, so give them your own.
  existingSecret: ""
  # More names for the certificate that the chart makes, such as a load balancer's.
  hosts: []
  # Secrets with a key NAME.token for each user, and for each admin. Changes to them count
  # within a minute or two, with no restart.
  usersSecret: ""
  adminsSecret: ""

# The coordinator's policy file, as in {default: {gpus: 8}}.
policy: {}

# A Secret whose key `token` is a Hugging Face token, for gated models.
hubTokenSecret: ""

# Data, models, uploads and output in S3-compatible storage, in place of the shared volume.
bucket:
  path: ""  # s3://BUCKET/PREFIX. Jobs may use nothing outside it.
  endpoint: ""  # Default: Amazon's.
  region: ""
  # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, pods use
  # the role of this service account, or of their node.
  credentialsSecret: ""
  serviceAccountName: ""

# Data, models and output. Every pod has it at this path, and jobs may use no other. Beside a
# bucket there is none, unless you name a claim.
shared:
  mountPath: /shared
  existingClaim: ""
  # Otherwise a ReadWriteMany claim is made, which outlives the release.
  storageClass: ""
  size: 1Ti

logFormat: json
# "[::]" in a cluster that has only IPv6.
listenHost: 0.0.0.0

coordinator:
  serviceType: ClusterIP
  # For its SQLite database, so a block device and not NFS.
  storageClass: ""
  storageSize: 10Gi
  extraArgs: []
  extraEnv: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

agent:
  replicas: 1
  # For each agent, which exits with the reason if it cannot use them. With 0 it asks for no GPU,
  # and its jobs run on the CPU.
  gpus: 1
  # CPU workers at once in each agent. They share its cores.
  cpuSlots: 1
  # How long a job may take to finish its step and save. The pod gets 30 seconds more.
  stopGraceSeconds: 300
  sharedMemorySize: 2Gi
  runtimeClassName: ""
  extraArgs: []
  # Such as NCCL's variables.
  extraEnv: []
  # The GPUs are added to these. So is InfiniBand, by you: `rdma/ib: 1` under `limits`, or
  # whatever your device plugin calls it.
  resources:
    requests: {cpu: "1", memory: 4Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 7420
  runAsGroup: 7420
  fsGroup: 7420
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Workers neither encrypt nor authenticate, so only other agents may reach them.
networkPolicy:
  enabled: true
  # Who may reach the API and the page, which need tokens too. Default: this namespace.
  clients:
    - podSelector: {}
  # Who may read metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
