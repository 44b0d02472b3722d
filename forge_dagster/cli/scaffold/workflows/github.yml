# Tests a pull request, posts its effect on the data, and releases it once it is merged.
#
# It needs a self-hosted runner, on which forge and gh are installed. The repository variable
# FORGE_PROJECT names production's project folder there: a clone of this repository, with its .forge/ and landing files.
# A pull request's code runs on that machine, so those from forks are left out.
#
# The fetches prune and take no tags, since a deleted branch or tag such as fix would block a later fix/x.
name: forge

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  FORGE_PROJECT: ${{ vars.FORGE_PROJECT }}

jobs:
  diff:
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: self-hosted
    permissions:
      contents: read
      pull-requests: write
    concurrency: forge-diff-${{ github.head_ref }}
    env:
      BRANCH: ${{ github.head_ref }}
    steps:
      - name: Test, build apart and compare
        run: |
          rm -f report.md report.html
          git -C "$FORGE_PROJECT" fetch --prune --no-tags origin
          forge -C "$FORGE_PROJECT" diff "origin/$BRANCH" --output report.md --output report.html
      - name: Post the report
        if: ${{ !cancelled() && hashFiles('report.md') != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --repo "$GITHUB_REPOSITORY" --body-file report.md
      - if: ${{ !cancelled() && hashFiles('report.html') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: forge-report
          path: report.html

  release:
    if: github.event_name == 'push'
    runs-on: self-hosted
    concurrency: forge-release
    steps:
      - name: Release
        run: |
          git -C "$FORGE_PROJECT" fetch --prune --no-tags origin
          forge -C "$FORGE_PROJECT" release origin/main
