"""Fake credentials, generated at run time, in the files and syntax where real ones leak."""

import base64
import gzip
import random
import string
import textwrap

LETTERS = string.ascii_letters
ALPHANUMERIC = LETTERS + string.digits


class CredentialGenerator:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self.values = []

    def __call__(self, length, alphabet=ALPHANUMERIC):
        self.values.append("".join(self._random.choices(alphabet, k=length)))
        return self.values[-1]

    def key(self, kind="RSA ", separator="\n"):
        lines = textwrap.wrap(base64.b64encode(self._random.randbytes(600)).decode(), 64)
        self.values += lines
        armour = [f"-----{edge} {kind}PRIVATE KEY-----" for edge in ("BEGIN", "END")]
        return separator.join([armour[0], *lines, armour[1]])


def generate_credential_files(generate):
    return {
        ".env": f"A={generate(20)}\n",
        "deploy/prod.env": f"B={generate(20)}\n",
        "deploy/old.env.gz": gzip.compress(f"C={generate(20)}\n".encode()),
        "deploy/.ssh/id_rsa": generate.key("OPENSSH "),
        "deploy/.aws/credentials": f"[default]\nid = {generate(20)}\n",
        "web/.npmrc": f"//registry/:_authToken={generate(36)}\n",
        "deploy/.netrc": f"machine a login b password {generate(9)}\n",
        "deploy/server.pem": generate.key(),
        "deploy/terraform.tfstate": f'{{"value": "{generate(20)}"}}',
    }


def generate_secret_lines(generate):
    """Map each kind of secret to a file name and a line that contains it."""
    upper = string.ascii_uppercase + string.digits
    jwt = ".".join(["ey" + "J" + generate(20), "ey" + "J" + generate(30), generate(43)])
    escaped_key = generate.key("", "\\n")
    joined_key = generate.key("EC ", '\\n" +\n    "')
    return {
        "AWS id": ("a.py", f'client("{"AK" + "IA" + generate(16, upper)}")'),
        "AWS secret": ("a.ini", f"aws_secret_access_key = {generate(40, ALPHANUMERIC + '+/')}"),
        "GitHub": ("a.sh", f"clone {'gh' + 'p_' + generate(36)}"),
        "GitHub, fine-grained": (
            "a.md",
            f"Use {'github' + '_pat_' + generate(22)}_{generate(59)} here.",
        ),
        "GitLab": ("a.rb", f"connect('{'gl' + 'pat-' + generate(20)}')"),
        "Slack": (
            "a.js",
            f"new Client('{'xo' + 'xb-' + generate(12, string.digits)}-{generate(24)}')",
        ),
        "Slack hook": ("a.js", f"post('https://hooks.slack.com/services/T01/B02/{generate(24)}')"),
        "Stripe": ("a.php", f"$stripe = new Stripe('{'sk_' + 'live_' + generate(24)}');"),
        "OpenAI": ("a.ts", f'new OpenAI("{"sk-" + "proj-" + generate(48)}")'),
        "Hugging Face": ("a.py", f'login("{"hf" + "_" + generate(34, LETTERS)}")'),
        "Google": ("a.html", f'<script src="maps?k={"AI" + "za" + generate(35)}">'),
        "npm": ("a.yml", f"run: publish {'npm' + '_' + generate(36)}"),
        "SendGrid": ("a.go", f'send("{"SG" + "." + generate(22)}.{generate(43)}")'),
        "JWT": ("a.rs", f'let session = "{jwt}";'),
        "bearer": ("a.sh", f'curl -H "Authorization: Bearer {generate(32)}" $URL'),
        "URL": ("a.py", f'connect("postgres://app:{generate(14)}@db/app")'),
        "compose": ("docker-compose.yml", f"      POSTGRES_PASSWORD: {generate(24, LETTERS)}"),
        "lower case": ("a.yml", f"password: {generate(24, string.ascii_lowercase)}"),
        "compose list": ("a.yml", f"      - MYSQL_ROOT_PASSWORD={generate(16)}"),
        "Kubernetes": ("a.yaml", f"- name: DB_PASSWORD\n  value: {generate(16)}"),
        "Dockerfile": ("Dockerfile", f"ENV API_TOKEN {generate(32)}"),
        "JSON": ("a.json", f'{{"apiKey": "{generate(32, "0123456789abcdef")}"}}'),
        "XML": ("a.xml", f"<password>{generate(16)}</password>"),
        "Go": ("a.go", f'clientSecret := "{generate(32)}"'),
        "typed": ("a.py", f'SECRET_KEY: str = "{generate(50)}"'),
        "connection string": ("a.cs", f'Open("Server=db;Password={generate(16)};Pooling=true");'),
        "flag": ("a.sh", f"mysql --password={generate(16)} app"),
        "key in a string": ("a.py", f'KEY = """{generate.key()}"""'),
        "key in JSON": ("a.json", f'{{"private_key": "{escaped_key}"}}'),
        "key in pieces": ("a.java", f'String key = "{joined_key}";'),
    }
