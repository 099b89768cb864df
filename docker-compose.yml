# A coordinator, two workers and a ps.
#
#   export FARHAND_TOKEN=$(openssl rand -hex 32)
#   docker compose up --build --wait
#   farhand status 127.0.0.1:7470          # a client on the host
#   docker compose run --rm client         # the digits demo, from inside
#   farhand view-key                       # opens the dashboard, at http://127.0.0.1:7480
#
# Each worker has two addresses. Its peers dial the service's name (--advertise), and clients on
# the host dial the published port (--advertise-external). Large tensors take a second port, the lane.

x-farhand: &farhand
  build: .
  environment: &environment
    FARHAND_TOKEN: ${FARHAND_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
    FARHAND_METRICS: 0.0.0.0:9470
  # A process with the id 1 ignores SIGTERM unless it has a handler, which a script has not.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-timing: &timing
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 30s

x-worker: &worker
  <<: *farhand
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on: [coordinator]
  # Tensors may take 80% of it. The rest go to files with no names, so the workers share `spill`.
  mem_limit: ${WORKER_MEMORY:-2g}
  volumes: ["data:/data", "spill:/var/spool/farhand"]
  environment:
    <<: *environment
    FARHAND_DATA_ROOT: /data
    FARHAND_SPILL_DIR: /var/spool/farhand
  healthcheck:
    <<: *timing
    test: [CMD, farhand, health, "127.0.0.1:7471"]

services:
  coordinator:
    <<: *farhand
    restart: unless-stopped
    command: coordinator --listen 0.0.0.0:7470 --state-dir /var/lib/farhand --dashboard 0.0.0.0:7480
    mem_limit: 1g
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7480:7480", "127.0.0.1:9470:9470"]
    volumes: ["state:/var/lib/farhand"]
    healthcheck:
      <<: *timing
      test: [CMD, farhand, health, "127.0.0.1:7470"]

  worker-0:
    <<: *worker
    command: >-
      worker --job worker --task 0 --coordinator coordinator:7470 --listen 0.0.0.0:7471
      --advertise worker-0:7471 --advertise-external 127.0.0.1:7471
      --lane-port 7481 --advertise-external-lane-port 7481
    ports: ["127.0.0.1:7471:7471", "127.0.0.1:7481:7481", "127.0.0.1:9471:9470"]

  worker-1:
    <<: *worker
    command: >-
      worker --job worker --task 1 --coordinator coordinator:7470 --listen 0.0.0.0:7471
      --advertise worker-1:7471 --advertise-external 127.0.0.1:7472
      --lane-port 7481 --advertise-external-lane-port 7482
    ports: ["127.0.0.1:7472:7471", "127.0.0.1:7482:7481", "127.0.0.1:9472:9470"]

  ps-0:
    <<: *worker
    command: >-
      worker --job ps --task 0 --coordinator coordinator:7470 --listen 0.0.0.0:7471
      --advertise ps-0:7471 --advertise-external 127.0.0.1:7473
      --lane-port 7481 --advertise-external-lane-port 7483
    ports: ["127.0.0.1:7473:7471", "127.0.0.1:7483:7481", "127.0.0.1:9473:9470"]

  client:
    <<: *farhand
    profiles: [client]
    # `up --build` passes over a service that has a profile, so each run builds, from the cache.
    pull_policy: build
    volumes: ["data:/data"]
    entrypoint: [python]
    command: [examples/digits.py]
    environment:
      <<: *environment
      FARHAND_COORDINATOR: coordinator:7470
    depends_on:
      worker-0: {condition: service_healthy}
      worker-1: {condition: service_healthy}

volumes:
  data:
  state:
  spill:
