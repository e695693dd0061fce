# A cluster on one machine, with mutual TLS. See docs/deployment.md.
name: zsr

x-common: &common
  image: zsr-dask:0.3.0
  # Build it first, from deploy/Dockerfile.
  pull_policy: never
  user: ${ZSR_USER:-10001}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  working_dir: /data
  volumes:
    - ${ZSR_FOLDER:?set ZSR_FOLDER to the absolute path of the folder with your data}:/data
    # Any user can write to the image's /tmp and /var/tmp, and so to a volume mounted there.
    - /tmp
    - tls:/var/tmp
  environment:
    DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
    DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
    DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /var/tmp/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /var/tmp/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /var/tmp/tls.key
    DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /var/tmp/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /var/tmp/tls.key
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /var/tmp/tls.crt
    DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /var/tmp/tls.key
    DASK_ZSR__CONNECT_TIMEOUT: 1m
    # Passed on from your shell, where they are set.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:

services:
  certificate:
    <<: *common
    command:
      - sh
      - -c
      - >-
        test -f /var/tmp/tls.crt ||
        openssl req -x509 -newkey rsa:3072 -noenc -days 3650 -subj /CN=zsr
        -keyout /var/tmp/tls.key -out /var/tmp/tls.crt

  scheduler:
    <<: *common
    command:
      - dask
      - scheduler
      - --protocol=tls
      - --host=0.0.0.0
      - --port=8786
      - --dashboard-address=0.0.0.0:8787
    ports: ["127.0.0.1:8786:8786", "127.0.0.1:8787:8787"]
    restart: unless-stopped
    depends_on:
      certificate: {condition: service_completed_successfully}

  worker:
    <<: *common
    command:
      - dask
      - worker
      - --no-nanny
      - --preload=zsr_dask.cluster.retirement
      - --host=0.0.0.0
      - --nthreads=1
      # All of the container's limit.
      - --memory-limit=1.0
      - --no-dashboard
      - --dashboard-address=127.0.0.1:0
    deploy:
      replicas: ${ZSR_WORKERS:-2}
      resources:
        limits:
          memory: ${ZSR_WORKER_MEMORY:-4g}
    restart: unless-stopped
    stop_grace_period: 1m
    depends_on: [scheduler]

  zsr:
    <<: *common
    entrypoint: [zsr]
    command: [doctor, "--workers=${ZSR_WORKERS:-2}"]
    profiles: [run]
    depends_on: [worker]

volumes:
  tls:
