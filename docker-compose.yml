# CPU, on 127.0.0.1:8000:  docker compose up
# GPU, on 127.0.0.1:8001:  docker compose --profile gpu up opserve-gpu
name: opserve

x-service: &service
  read_only: true
  volumes: ["kernels:/var/cache/opserve"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The service exits when a GPU fault leaves it unusable, and counts on being started again.
  restart: unless-stopped
  # Longer than OPSERVE_SHUTDOWN_TIMEOUT, so that requests in flight finish before the kill.
  stop_grace_period: 30s

x-environment: &environment
  # With no value here, Compose passes on yours as it is: unset asks for no key, and empty stops the start.
  OPSERVE_API_KEY:
  OPSERVE_SHUTDOWN_TIMEOUT: "25"

services:
  opserve:
    <<: *service
    build: {context: ., target: cpu}
    image: opserve:cpu
    pull_policy: build
    ports: ["127.0.0.1:8000:8000"]
    environment: *environment

  opserve-gpu:
    <<: *service
    # Behind a profile, because asking for a GPU on a machine with none is an error.
    profiles: [gpu]
    build:
      context: .
      target: gpu
      args: {CUDA: "${CUDA:-cuda12}"}
    image: opserve:gpu
    pull_policy: build
    ports: ["127.0.0.1:8001:8000"]
    environment:
      <<: *environment
      # A GPU that cannot be used then fails the start, and is not quietly replaced by the CPU.
      OPSERVE_DEFAULT_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  # Compiled kernels, so that only the first start compiles them.
  kernels:
