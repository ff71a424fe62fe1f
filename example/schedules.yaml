# Two turns that start by the clock. Each writes to a chat of its own, which the page lists.
#
#   HAL_TOKEN=choose-one hal serve example/schedules.yaml
#
# Sign in at http://127.0.0.1:8086/hal/ui/ with that token, and open "Pulse".
auth:
  tokens:
    - token: ${HAL_TOKEN}
      user: ada
schedules:
  - name: Morning briefing
    cron: 30 7 * * MON-FRI
    timezone: Europe/Oslo
    user: ada
    message: Suggest three things to do first today.
  - name: Pulse
    every_seconds: 10
    user: ada
    message: Say that you are still there.
scheduling:
  users_may_add: true
