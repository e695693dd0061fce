image:
  # Where you pushed the image built from deploy/Dockerfile. Required.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  # Names of Secrets for a private registry.
  pullSecrets: []

s3:
  # Only for a server other than Amazon's, such as https://minio.example.org.
  endpoint: ""
  region: us-east-1
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Empty for workload identity.
  secretName: ""
  # A ConfigMap with ca.crt, if the endpoint's certificate is from a private authority.
  caConfigMap: ""

serviceAccount:
  # For workload identity, such as eks.amazonaws.com/role-arn. Workers and jobs use the account.
  annotations: {}

# Each pod's request and limit are both its cpu and memory.
scheduler:
  cpu: 1
  memory: 2Gi

worker:
  replicas: 2
  # A worker runs a thread for each cpu, rounded up.
  cpu: 2
  memory: 8Gi
  # Node disk for what does not fit in memory, in Gi.
  spill: 20Gi

# Let the Dask operator, which you install, run the cluster and scale its workers.
operator:
  enabled: false
  # Where the operator runs. The network policy lets it in from there.
  namespace: dask-operator
  minWorkers: 1
  maxWorkers: 10

job:
  # The text of an experiment: --set-file job.experiment=no2.toml. Empty for a cluster alone.
  experiment: ""
  # Whether that is the file of an assessment, for `zsr assess`. Its layers must be on S3 too.
  assess: false
  # An s3:// folder for model.zsr, predictions.zarr and checkpoints/, or for the assessment.
  output: ""
  # Arguments of `zsr ingest --append`, which then runs first: files, store, options.
  ingest: []
  # Whether to cross-validate before the final fit. An assessment always does.
  evaluate: true
  # A cron schedule, in UTC, on which to ingest, and to fit or assess again.
  schedule: ""
  # A run still unfinished after this long is stopped. The next one resumes from its checkpoint.
  deadlineHours: 24
  cpu: 1
  memory: 4Gi

# With neither setting, Helm makes an authority and a certificate for this release.
tls:
  # Your own Secret with ca.crt, tls.crt and tls.key.
  secretName: ""
  # Have cert-manager make them.
  certManager: false

# Lists of NetworkPolicy peers that may connect, besides the release's own pods.
networkPolicy:
  # To the scheduler's TLS port.
  clients: []
  # To the dashboard and the metrics, which have no authentication.
  monitoring: []

# For the Prometheus operator. Pods carry prometheus.io annotations in any case.
podMonitor:
  enabled: false
  labels: {}

# For every pod. env maps names to values.
env: {}
nodeSelector: {}
tolerations: []
