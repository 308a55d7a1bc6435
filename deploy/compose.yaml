name: tokenmill

x-replica: &replica
  image: tokenmill:cpu
  pull_policy: never
  command: ["${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
  environment:
    TOKENMILL_API_KEY: ${TOKENMILL_API_KEY:?set TOKENMILL_API_KEY}
    TOKENMILL_LOG_FORMAT: json
    HF_TOKEN:
  # Each replica takes all the cores that it is allowed, so two must not be allowed the same ones.
  cpus: ${REPLICA_CPUS:?set REPLICA_CPUS to half of the cores}
  volumes: [cache:/cache]
  stop_grace_period: 130s  # longer than --drain-seconds
  restart: unless-stopped

services:
  replica-1:
    <<: *replica
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    networks:
      default: {ipv4_address: 172.29.87.11}

  replica-2:
    <<: *replica
    networks:
      default: {ipv4_address: 172.29.87.12}

  nginx:
    image: nginx:1.28-alpine
    ports: ["${LISTEN:-127.0.0.1:8080}:8080"]
    volumes: [./nginx.conf:/etc/nginx/nginx.conf:ro]
    stop_grace_period: 130s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

# Fixed addresses, because nginx looks a name up only once and a replaced container could get another.
networks:
  default:
    ipam:
      config: [{subnet: 172.29.87.0/24, ip_range: 172.29.87.128/25}]

volumes:
  cache:
  prometheus:
