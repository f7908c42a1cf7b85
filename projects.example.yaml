# What FileManager MCP serves, and to whom. Every key is described in docs/config.md.
#
# 1. Copy both example files. Reading YAML needs PyYAML: python3 -m pip install PyYAML
#      $ cp projects.example.yaml projects.yaml
#      $ cp .env.example .env
# 2. Fill in the two empty values in .env, as its comments say.
# 3. See what would be served, then start the server:
#      $ python3 filemanager_mcp.py --check
#      $ python3 filemanager_mcp.py
#
# To use an optional setting below, remove the "# " in front of it.

defaults:                       # for every project; a project may set any of these again
  max_file_size: 8 MiB          # a larger file is listed, but never read or searched
  max_log_size: 16 GiB          # the same for logs, unpacked; if left out, max_file_size holds
  max_table_size: 2 GiB         # the same for a dump or a CSV, unpacked, in query
  # max_reply_bytes: 32000      # a longer answer comes in pages
  # search_timeout: 10          # seconds

projects:
  - id: game-data               # lower-case letters, digits, - and _
    name: Game server data
    description: NPCs, drops, items, dialogs and server rates.   # the model reads this
    paths:                      # absolute folders; ${VAR} and ~ expand
      - ${GAME_DATA_DIR}        # clients see only the last part of the path
      # - {path: "${LOGIN_DATA_DIR}", as: login-data}   # "as" gives a root another name
    extensions: [.xml, .htm, .html, .csv, .yaml, .properties, .log, .log.*]   # or ["*"]; .log.* adds x.log.2.gz; dumps need .sql or .sql.gz
    exclude: ["**/secrets/**", "**/backup/**"]   # a glob that starts with * needs its quotes
    api_keys: ["${FM_KEY_GAME}"]   # or the sha256: line that --new-key prints
    # file_names: [Makefile]    # whole names to serve besides the extensions
    # logs: ["logs/*.txt"]      # further files to take for logs, of up to max_log_size
    # query: false              # offer no SQL over this project's files
    # encoding: {"**/legacy/**": cp1251}   # or one name for all files; the default is utf-8
    # gitignore: true           # find and search skip what .gitignore files name
    # mask_secrets: false       # send passwords in settings files as they are

  # - id: blog                  # a second project, with a key of its own and article checks
  #   paths: ["${BLOG_DIR}"]
  #   extensions: [.md]
  #   api_keys: ["${FM_KEY_BLOG}"]
  #   articles: {language: en, tag_count: [4, 6]}
