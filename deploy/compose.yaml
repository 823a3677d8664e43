# The server with its embedded broker on a GPU host. Without a GPU, delete the `deploy` block.
name: flcs

services:
  server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    hostname: flcs # The dashboard's certificate names it, and is replaced if it changes.
    init: true
    restart: unless-stopped
    ports:
      - "8883:8883" # TLS. The loopback port stays inside the container.
      - "127.0.0.1:8760:8760" # The dashboard, by HTTPS. It is locked until `flcs-server password` is run.
    volumes:
      - data:/data
    cap_drop: [ALL]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  data:
