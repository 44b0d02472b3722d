"""A standard generator turns the OpenAPI document into types that TypeScript can use."""

import json
import shutil

import pytest

TOOLS = ["openapi-typescript@7.13.0", "typescript@5.9.3", "openapi-fetch@0.17.0"]
PROGRAM = """
    import createClient from "openapi-fetch";
    import type { paths } from "./api.js";

    const api = createClient<paths>({ baseUrl: "/api/v1", headers: { Authorization: "Bearer TOKEN" } });
    const search = "/objects/Member@1/search";

    const found = await api.POST(search, {
      body: { where: { or: [{ town: { eq: "Bonn" } }, { not: { team: { in: [1] } } }] }, order_by: ["-credit"] },
    });
    export const credit: string | null | undefined = found.data?.items[0].properties.credit;
    export const code: string | undefined = found.error?.code;

    const params = { path: { key: "M1" }, query: { version: 1 } };
    const visits = await api.GET("/objects/Member@1/{key}/links/visits", { params });
    export const times: number | null | undefined = visits.data?.items[0].link.times;
    await api.POST("/actions/spend", { body: { key: "M1", parameters: { amount: "1.50" }, dry_run: true } });

    // @ts-expect-error: the value has another type
    await api.POST(search, { body: { where: { team: { eq: "one" } } } });
    // @ts-expect-error: there is no such property
    await api.POST(search, { body: { order_by: ["twon"] } });
    // @ts-expect-error: a parameter is missing
    await api.POST("/actions/spend", { body: { key: "M1", parameters: {} } });
    """


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
def test_openapi_typescript_gives_types_that_strict_tsc_accepts(reader, scratch):
    document = json.dumps(reader.get("/openapi.json"))
    scratch.write({"package.json": '{"type": "module"}', "openapi.json": document, "use.ts": PROGRAM})
    scratch.shell("npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", *TOOLS)
    scratch.shell("node_modules/.bin/openapi-typescript", "openapi.json", "--output", "api.ts")
    scratch.shell("node_modules/.bin/tsc", "--strict", "--noEmit", "--module", "nodenext", "use.ts")
