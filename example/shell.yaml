# An agent with one tool, a sandboxed shell. It needs bubblewrap.
#
#   hal chat example/shell.yaml --model openai:MODEL
#
# Each command waits for your approval. Its files are kept in `workspace`, beside this file.
prompt:
  system: >-
    You do the user's tasks with bash, in /workspace. Look before you change anything, keep output short,
    check your work, and then say briefly what you did.
toolkit:
  allow: [bash]
  root: workspace
  shared: true
orchestrator:
  max_tool_rounds: 40
