# A DevOps assistant with no code of its own. README.md says how to run it.
provider:
  type: openai
  model: ${MODEL:-qwen3:8b}
  base_url: ${MODEL_URL:-http://localhost:11434/v1}
  api_key: ${MODEL_KEY:-none}
  retries: 1
  fallbacks:
    - type: openai
      model: ${SPARE_MODEL:-qwen3:4b}
      base_url: ${SPARE_MODEL_URL:-http://localhost:11434/v1}
      api_key: ${SPARE_MODEL_KEY:-none}

prompt:
  identity: You help the engineers on call to find and fix faults in a web shop's services.
rules: rules.md
skills: skills
documents: runbooks

mcp:
  wait_seconds: 30
  servers:
    - name: cluster            # A stand-in. Put your own server's command or url here.
      command: ${PYTHON:-python}
      args: [demo_cluster.py]

toolkit:
  allow: [read_file, write_file, send_file]
  ask: []                      # Reports go in the user's own workspace, so they need no approval.

guardrails:
  deny_tools: ["cluster__delete_*"]
  require_scopes:
    cluster__restart: [operator]
  deny_patterns:
    - pattern: '(?i)\bdatabase\b'
      tools: [cluster__restart]
      reason: Only the database team restarts the database. Tell the user to page them.
  ask: [cluster__restart]

redact:
  patterns:
    url_password: '(?<=://\w{1,32}:)[^\s@/]{1,128}@'
    aws_key_id: '\b(?:AKIA|ASIA)[A-Z0-9]{16}\b'

auth:
  tokens:
    - token: ${OPERATOR_TOKEN}
      user: {id: operator, scopes: [operator]}
    - token: ${VIEWER_TOKEN}
      user: viewer
session_store: sqlite:///devops.db
orchestrator:
  max_tool_rounds: 15
