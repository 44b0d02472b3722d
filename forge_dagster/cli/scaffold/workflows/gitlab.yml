# Tests a merge request, posts its effect on the data, and releases it once it is merged.
#
# It needs a shell runner with the tag forge, on which forge and curl are installed. The variable FORGE_PROJECT names
# production's project folder there: a clone of this repository, with its .forge/ and landing files. The masked variable
# FORGE_COMMENT_TOKEN holds a project access token with the role Reporter and the scope api.
# A merge request's code runs on that machine, so those from forks are left out.
#
# The fetches prune and take no tags, since a deleted branch or tag such as fix would block a later fix/x.
variables:
  GIT_STRATEGY: none

forge-diff:
  stage: test
  tags: [forge]
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_MERGE_REQUEST_PROJECT_ID
  script:
    - rm -f report.md report.html
    - git -C "$FORGE_PROJECT" fetch --prune --no-tags origin
    - forge -C "$FORGE_PROJECT" diff "origin/$CI_MERGE_REQUEST_SOURCE_BRANCH_NAME" --output report.md --output report.html
  after_script:
    - >-
      test ! -f report.md || curl --fail --silent --show-error --output /dev/null
      --header "PRIVATE-TOKEN: $FORGE_COMMENT_TOKEN" --data-urlencode body@report.md
      "$CI_API_V4_URL/projects/$CI_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
  artifacts:
    when: always
    expose_as: Effect on the data
    paths: [report.html]

forge-release:
  stage: deploy
  tags: [forge]
  resource_group: forge-release
  rules:
    - if: $CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == "main"
  script:
    - git -C "$FORGE_PROJECT" fetch --prune --no-tags origin
    - forge -C "$FORGE_PROJECT" release origin/main
