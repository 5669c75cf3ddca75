# The official TF Serving image, the sidecar and TensorBoard. MODEL is a folder that holds VERSION/saved_model.pb.
#
#   export MODEL=/path/to/model PROFSYNC_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --detach
#   profsync capture --host 127.0.0.1:8500
name: profsync

services:
  serving:
    image: docker.io/tensorflow/serving:2.19.0
    command: [--grpc_max_threads=64] # It rejects calls past these, and a capture takes one.
    user: "65532:65532" # The sidecar's, so that it can empty the folders that the server makes in the spool.
    depends_on: [profsync] # Whose image gives the new spool its owner.
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    volumes:
      - ${MODEL:?set MODEL to the folder of a model}:/models/model:ro
      - spool:/tmp/tensorboard

  profsync:
    build: ..
    command:
      - serve
      - --spool=/tmp/tensorboard
      - --logdir=/logs
      - --host=serving:8500
      - --listen=0.0.0.0:8510
      - --remove-shipped
      - --spool-cap=1GiB
      - --tensorboard-url=http://127.0.0.1:6006
    environment:
      PROFSYNC_TOKEN: ${PROFSYNC_TOKEN:?set PROFSYNC_TOKEN to a secret}
    read_only: true
    mem_limit: 384m
    stop_grace_period: 30s
    ports: ["127.0.0.1:8510:8510"]
    volumes: [spool:/tmp/tensorboard, logs:/logs, /scratch]

  tensorboard:
    build:
      context: ..
      args: {EXTRAS: viewer}
    # The Capture Profile button has the server write to this same path, which there is the spool.
    entrypoint: [tensorboard, --logdir=/tmp/tensorboard, --bind_all, --port=6006]
    read_only: true
    ports: ["127.0.0.1:6006:6006"]
    volumes: [logs:/tmp/tensorboard, /scratch]

volumes:
  spool:
  logs:
