# A lead and a team of two. It runs on the mock model, or add --model openai:MODEL.
#
#   hal serve example/agents.yaml
#   hal chat example/agents.yaml --agent editor
#
# The mock delegates when it is told whom to ask. The writer's call then waits for your approval:
#
#   Ask the writer to write "motto.txt" with "Less is more" and ask the editor to show some Markdown
prompt:
  identity: You lead a small team. Delegate the writing and the checking, and then report briefly.
toolkit:
  allow: [read_file, write_file, send_file]   # A child may use only what its parent may.

agents:
  writer:
    description: Writes a text, and saves it as a file.
    prompt:
      identity: You write short, plain texts. Save each as a file, and send it to the user.
    allow: [write_file, send_file]
  editor:
    description: Reads a file, and says what to improve.
    prompt:
      identity: You are an exacting editor. Quote each weak sentence, and give a better one.
    allow: [read_file]
