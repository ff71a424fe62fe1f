# Three replicas behind nginx, with sessions in PostgreSQL and Redis as the broker. See docs/operate/deployment.md.

x-replica: &replica
  build:
    context: ../..
    dockerfile: example/deploy/Dockerfile
  environment:
    MODEL: ${MODEL:-mock}
    OPENAI_API_KEY:
    JWT_SECRET: ${JWT_SECRET:?Set JWT_SECRET to 32 or more random characters}
    STORE_URL: postgresql://hal@postgres/hal
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    BROKER_URL: redis://redis
    TRUSTED_PROXIES: 172.29.86.10
  init: true
  restart: unless-stopped
  stop_grace_period: 30s  # Longer than orchestrator.shutdown_grace_seconds.
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

services:
  # nginx looks a name up only when it starts, so a replica keeps its address when it is replaced.
  hal1:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.86.11}}
  hal2:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.86.12}}
  hal3:
    <<: *replica
    networks: {default: {ipv4_address: 172.29.86.13}}

  nginx:
    image: nginx:stable
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    networks: {default: {ipv4_address: 172.29.86.10}}
    restart: unless-stopped
    depends_on:
      hal1: {condition: service_healthy}
      hal2: {condition: service_healthy}
      hal3: {condition: service_healthy}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: hal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes: ["sessions:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, hal]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    command: [redis-server, --save, ""]  # A broker holds nothing that must outlive it.
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

networks:
  default:
    ipam:
      config:
        - {subnet: 172.29.86.0/24, ip_range: 172.29.86.128/25}

volumes:
  sessions:
