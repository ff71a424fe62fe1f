# The assistant of both shops. app.py serves it, and `hal eval hal.yaml cases.yaml` tests it.
provider: ${HAL_MODEL:-mock_model:model}

prompt:
  identity: You are the support assistant of an online shop.
  response_guidelines: >-
    Be brief and friendly. Answer from the shop's documents and your tools, and say so when they hold no answer.
    Never say that a refund is paid before the tool has said so.

tools: orders:tools
plugins: [orders:refund_rules]

# Each shop is a tenant, and its documents exist only for its own customers.
documents:
  sources:
    - {path: documents/otter, audience: {tenants: [otter]}}
    - {path: documents/heron, audience: {tenants: [heron]}}

staff: true
session_store: sqlite:///hal.db

transport:
  ui:
    title: Support
    accent: "#0a7d55"
    welcome: How can we help?
    suggestions:
      - Where is order A-18?
      - How long do I have to return something?
      - Please refund order A-17
      - I want to talk to a person
