# One replica's settings. Every replica has the same.
provider: ${MODEL:-mock}
auth:
  jwt:
    secret: ${JWT_SECRET}
session_store: ${STORE_URL}
broker: ${BROKER_URL}
transport:
  trusted_proxies: ${TRUSTED_PROXIES:-127.0.0.1}
  cors_origin: []
