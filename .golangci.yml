version: "2"
run:
  build-tags: [ucx]
linters:
  enable: [copyloopvar, errorlint, intrange, misspell, nolintlint, revive, unconvert, unparam, usetesting]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/remotedram/remotedram]
