# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  loramux:
    build:
      context: ..
      args: {DEVICE: cuda}
    image: loramux:0.1.0-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
