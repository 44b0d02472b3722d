- id: forge-check
  name: forge check
  entry: forge check --locked
  language: system
  pass_filenames: false
  always_run: true
- id: forge-test
  name: forge test
  entry: forge test
  language: system
  pass_filenames: false
  always_run: true
