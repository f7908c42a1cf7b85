# With projects.yaml and .env made from the example files, at the top of the repository:
#   docker compose --env-file .env -f deploy/compose.yaml up --build
# User 65532 must be able to read projects.yaml and the data.
# Compose expands $ in .env, unless the value is in single quotes: FM_KEY_GAME='abc$def...'
services:
  filemanager-mcp:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports:
      - "127.0.0.1:3000:3000"
    environment:
      GAME_DATA_DIR: /data/game-data
      FM_KEY_GAME: ${FM_KEY_GAME:?set it in .env}
      # On 0.0.0.0, the Host header is checked only if this is set.
      FM_ALLOWED_HOSTS: ${FM_ALLOWED_HOSTS:-localhost}
    volumes:
      - ../projects.yaml:/config/projects.yaml:ro
      - ${GAME_DATA_DIR:?set it in .env}:/data/game-data:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 2g
    pids_limit: 256
    restart: unless-stopped
