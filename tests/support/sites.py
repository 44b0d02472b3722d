"""A scratch project whose store and landing files are on servers."""

import secrets
import textwrap

from projects import Scratch
from servers import REGION


class Site:
    """An empty database and a folder in the bucket."""

    def __init__(self, postgres, seaweed, rest=False):
        self.postgres, self.seaweed, self.name = postgres, seaweed, f"p{secrets.token_hex(6)}"
        postgres.run(f"CREATE DATABASE {self.name}")
        self.catalog = f", catalog: {{url: '{seaweed.rest}', prefix: {self.name}}}" if rest else ""
        if rest:
            seaweed.add_table_bucket(self.name)
        self.s3 = f"s3: {{endpoint: '{seaweed.endpoint}', region: {REGION}}}\n"
        self.landing = f"landing: s3://lake/{self.name}/in\n"
        self.warehouse = f"s3://lake/{self.name}/warehouse"
        self.store = f"store: {{ledger: '{postgres.url(self.name)}', warehouse: '{self.warehouse}'{self.catalog}}}\n"
        self.settings = self.store + self.s3 + self.landing
        self.environment = {
            "PGPASSWORD": postgres.secret,
            "AWS_ACCESS_KEY_ID": "forge",
            "AWS_SECRET_ACCESS_KEY": seaweed.secret,
        }

    def deliver(self, path, content):
        self.seaweed.client.put_object(Bucket="lake", Key=f"{self.name}/in/{path}", Body=content)

    def files(self):
        return self.seaweed.keys(f"{self.name}/warehouse/")

    def sql(self, statement):
        return self.postgres.run(statement, self.name)


class OnServers(Scratch):
    """What is written to data/ goes to the bucket."""

    def __init__(self, root, site, branch=None):
        super().__init__(root, branch)
        self.site = site

    def write(self, files):
        for name, content in files.items():
            data = textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content
            if name.startswith("data/"):
                self.site.deliver(name, data)
            else:
                super().write({name: data + f"\n{self.site.settings}".encode() if name == "forge.yaml" else data})
        return self
