"""What is masked and what is shown, in each kind of file. All secrets here are made up."""

import contextlib
import csv
import io
import json
import random
import re
import sqlite3
from xml.etree import ElementTree

import pytest
import yaml

import filemanager_mcp as fm

SECRET = "Zq7hunter2Xv9w"
LONG = "0123456789abcdefghijklmn"

# One form to a line, under a file's name. ⏎ is a line end and § the secret. Exactly what stands
# between « and » is masked; a bare § is short for «§».
MASKED = r"""
== db.properties
url=jdbc:sqlserver://h;password=«ab&§»;
url=jdbc:sqlserver://h;password=«ab;§»;encrypt=true
url=jdbc:mysql://h/db?user=a&password=«ab&§»&ssl=1
url=jdbc:mysql://h/db?password=«ab,§»
url=jdbc:sqlserver://h;password=«=a'-§»;
url=amqp://a:«b/§»@h
url=jdbc:oracle:thin:scott/§@db:1521/main
odbc=Driver={SQL Server};Uid=a;Pwd=«{a;b=§}»;Database=c
odbc=DSN=a;PWD=«{§}»
ado=Server=a; Password=«my §»; Timeout=5
ado=Password=«my §»;Server=a
ado=Server=a;Password='«a;b=§»';Timeout=5
ado=Server=a;Password=«it's§»
Password=«ab,§;»
Password=«correct horse battery staple»
Password=«Correct Horse Battery»
DB_PASSWORD_2=«letmein»
DB_PASSWORD_REPLICA=§
API_KEY_PROD=«letmein»
API_KEY_V2=«letmein»
ENCRYPTION_KEY=«letmein»
JWT_SIGNING_KEY=«letmein»
STRIPE_KEY=§
API Key = «letmein»
PGPASSWORD=«letmein»
java.naming.security.credentials=§
SMTP_PASS=«1234»
PROXY_PASS=«letmein»
azure=AccountName=a;AccountKey=«§+/==»;EndpointSuffix=core.windows.net
bus=Endpoint=sb://a/;SharedAccessKeyName=Root;SharedAccessKey=«§=»
spring.datasource.password=«${DB_PASSWORD:§}»
server.ssl.key-store-password=«changeit»
sasl.jaas.config=a.PlainLoginModule required username="a" password="§";
JAVA_OPTS=-Xmx1g -Ddb.password=§ -Da=b
db.password «two words»
dsn=root:§@tcp(db:3306)/main
dsn=root:«a@b:§»@unix(/run/db.sock)/main
== site.conf
SetEnv DB_PASSWORD «letmein»
  SetEnv API_TOKEN "«two words»"
fastcgi_param DB_PASSWORD «letmein»;
proxy_set_header Authorization "Basic «dXNlcjpwYXNz»";
proxy_set_header X-Api-Key «letmein»;
RequestHeader set Authorization "Bearer §"
set $api_key "«letmein»";
AuthLDAPBindPassword «letmein»
masterauth «letmein»
# requirepass «foobared»
user admin password § groups a
rootpw «letmein»
== app.service
Environment=DB_PASSWORD=§
Environment="DB_PASSWORD=«my §»" "A=b"
ExecStart=/usr/bin/app --password «letmein» --port 1
== start.sh
export DB_PASSWORD=«letmein»
export DB_PASSWORD="«my §»"
PGPASSWORD=«letmein» psql -h db
DB_PASSWORD="«${DB_PASSWORD:-§}»"
mysql -u root -p«letmein» main
mysqldump -uroot -p'«my §»' main
redis-cli -h db -a «letmein» ping
sshpass -p «letmein» ssh -p 22 host
docker login -u a -p «letmein» registry
docker run -e MYSQL_ROOT_PASSWORD=«letmein» -p 80:80 mysql
curl -u admin:«letmein» https://example.com
curl -s \⏎  --user 'admin:«letmein»' https://example.com
curl -H "Authorization: token «letmein»" https://example.com
curl -H 'X-Api-Key: «letmein»' https://example.com
curl -d '{"password":"«my §»"}' https://example.com
curl -d "{\"password\":\"«my §»\"}" https://example.com
app --api-key «letmein» --verbose
keytool -storepass «changeit» -list
aws configure set aws_secret_access_key §
mysql -e "CREATE USER a IDENTIFIED BY '«letmein»'"
== start.bat
set DB_PASSWORD=«my §»
set "DB_PASSWORD=«my §»"
== start.ps1
$password = ConvertTo-SecureString "«letmein»" -AsPlainText
$password = "«letmein»"
$env:API_KEY = '«letmein»'
== Dockerfile
ENV DB_PASSWORD «letmein»
ENV A=b DB_PASSWORD=«letmein» C=d
ARG NPM_TOKEN=«letmein»
== compose.yml
command: redis-server --requirepass «letmein»
command: redis-server --requirepass "«my §»" --port 1
command: ["redis-server", "--requirepass", "«letmein»"]
command: [redis-server, --requirepass, «letmein», --save]
args:⏎  - --password⏎  - «letmein»⏎  - --verbose
test: ["CMD", "redis-cli", "-a", "«letmein»", "ping"]
test: ["CMD", "mysqladmin", "ping", "-p«letmein»"]
args: [--password=«letmein», --verbose]
environment:⏎  - DB_PASSWORD=«my §»⏎  - A=b
environment:⏎  POSTGRES_PASSWORD: «password»
env:⏎  - name: API_KEY_2⏎    value: "«letmein»"
env: [{name: DB_PASSWORD, value: «letmein»}]
password: «a, b] §»
db: Server=a;Password=«ab, §»;Timeout=5
db: "Server=a;Password=«ab #§»"
redis.conf: |⏎  requirepass §⏎  port 1
app.properties: |⏎  db.password=«my §»⏎  a=b
client-key-data: «LS0t§»
headers: {Authorization: Bearer «letmein», Accept: text}
== app.json
{"Default": "Server=a;Password=«ab,§»;"}
{"Default": "Server=a;Password=«my §»"}
{"Default": "Server=a;Password=«a'\"§»;Timeout=5"}
{"Default": "Server=a;Password=\"«a;§»\";"}
{"Jwt": {"Key": "§"}}
{"auths": {"registry": {"auth": "§"}}}
{"password": «123456», "b": 1}
{"password": "«Open sesame!»"}
{"API Key": "«letmein»"}
{"args": ["--token", "«letmein»"]}
{"headers": {"Authorization": "Bearer «letmein»"}}
{"adminPassword": {"value": "«letmein»"}}
[{"ParameterKey": "DBPassword", "ParameterValue": "«letmein»"}]
== events.jsonl
{"user": "a", "password": "«letmein»"}
== web.xml
<param-name>db.password</param-name><param-value>«letmein»</param-value>
<param-name>db.password</param-name>⏎  <param-value>«letmein»</param-value>
<property name="password"><value type="x">«letmein»</value></property>
<setting name="ApiKey" serializeAs="String">⏎<value>«letmein»</value></setting>
<env-entry-name>db/password</env-entry-name><env-entry-type>a</env-entry-type><env-entry-value>§<
<add key="Smtp Password" value="«letmein»"/>
<name> db.password </name><!-- a --><value>«letmein»</value>
<Set name="password">«letmein»</Set>
<Connector keystorePass="«changeit»" port="1"/>
<add connectionString="Server=a;Password=«ab,§»;"/>
<add connectionString="Server=a;Password=«my §»" providerName="b"/>
<add connectionString="Server=a;Password=&quot;«a;§»&quot;;"/>
<url>jdbc:mysql://h/db?user=a&amp;password=«a&amp;§»&amp;ssl=1</url>
<machineKey validationKey="§" decryptionKey="§"/>
<meta-data android:name="com.example.API_KEY" android:value="«letmein»"/>
<a dir="C:\" password=" §"/>
== db.csproj
<PropertyGroup><DbPassword>«letmein»</DbPassword></PropertyGroup>
== prod.tfvars
password = <<EOT⏎«letmein»⏎EOT
db_password = "«letmein»"
variable "db_password" {⏎  type = string⏎  default = "«letmein»"⏎}
== secret.yaml
kind: Secret⏎data:⏎  DATABASE_URL: «aHR0cA==»⏎  port: «5432»⏎type: Opaque
apiVersion: v1⏎data:⏎  a: «b»⏎kind: Secret⏎metadata:⏎  name: db⏎---⏎kind: ConfigMap⏎data:⏎  a: b
kind: "Secret"⏎stringData: {URL: «https://example.com/a», b: "«c»"}
kind: Secret⏎stringData:⏎  app.conf: |⏎    «a {»⏎    «b: c»⏎  next: '«true»'⏎  t: "{{ .Values.a }}"
items:⏎- data:⏎    a: «b»⏎  kind: Secret⏎- data:⏎    a: b⏎  kind: ConfigMap⏎kind: List
items:⏎- kind: ConfigMap⏎  data:⏎    a: b⏎- kind: Secret⏎  data:⏎    a: «b»
kind: Secret⏎metadata:⏎  annotations:⏎    k8s.io/last-applied-configuration: |⏎      «{"a":"b"}»
passwords:⏎  admin: §⏎  editor:⏎    old: "§"⏎  hint: a pet⏎port: abc123
db: {passwords: {admin: §}, host: abc123}
== secret.json
{"data": {"a": "«b»"}, "kind": "Secret", "metadata": {"name": "db"}}
{"items":[{"kind":"Secret","data":{"a":"«b}»","c":"«d»"}},{"kind":"ConfigMap","data":{"a":"b"}}]}
{⏎  "data": {⏎    "a": "«b»"⏎  },⏎  "kind": "Secret"⏎}
{"password": {"prod": "§", "format": "sha256"}, "host": "abc123"}
== secrets.toml
[passwords]⏎alice = "§"⏎[server]⏎host = "abc123"
== traffic.har
{"name": "Cookie", "value": "theme=dark; sessionid=«abcdef»; cart=§"}
{⏎  "name": "Authorization",⏎  "value": "Bearer «letmein»"⏎}
{"cookies": [{"name": "a", "value": "§", "domain": "web1.example.com"}], "host": "abc123"}
== secrets/db_password.txt
«letmein»
== secrets/mysql_root
«letmein»
== jwt.secret
«two words»
== passwords.txt
«admin:§»⏎Ask Anna for the others.
== wiki.md
| Host | **Password** | Note |⏎|---|---|---|⏎| web123 | `§` | abc123 |⏎| db | ask Anna | |
== db.txt
password = §
  db.password   = § (new)
passwords:⏎  admin: §
== config.bak
PASSWORD = "§"
== Makefile
DB_PASSWORD = §
export DB_PASSWORD ?= §
DB_PASSWORD := §
== lang/en/config.php
'smtp_password' => '§', 'password' => 'Secret word',
== wp-config.php
define('NONCE_KEY', '«a b|c»'); define('AUTH_SALT', '«a b|c»'); define('LOGGED_IN_KEY', '«a b»');
$db = mysqli_connect("localhost", "root", "«letmein»", "shop");
$db = new mysqli($host, $user, '«letmein»');
$db = new PDO("mysql:host=a;dbname=b", env('USER'), '«letmein»');
== Db.java
DriverManager.getConnection(url, "a,b", "«letmein»");
new PasswordAuthentication(user, "«letmein»".toCharArray());
== mail.py
server.login("a@example.com", "«letmein»")
requests.get(url, auth=("a", "«letmein»"))
== wifi.conf
psk="«let me in»"
wpa_psk=«letmein»
totp = «JBSWYDPEHPKPXP»
pincode = «4821»
PIN_CODE: «4821»
Passwort = «geheim»
Kennwort = «geheim»
senha = «segredo»
contraseña = «secreto»
密钥=«letmein»
bot = 123456789:«AA¶abcdefghi»
== options.sql
INSERT INTO a VALUES ('a:1:{s:8:\"password\";s:7:\"«letmein»\";}');
COPY a (b) FROM stdin;⏎{"password": "«letmein»"}⏎\.
== events.csv
id,body⏎5,"{""password"": ""«a, b»"", ""user"": ""c""}"
id,body⏎5,"run --password ""«my§»"" now"
== events.tsv
id	body⏎5	{"password": "«a, b»", "user": "c"}
id	body⏎5	password="«a,§»"
== server.log
Cookie: sessionid=«abcdef»; theme=dark
Set-Cookie: sid=«abcdef»; Path=/a1b2c3d; Domain=web1.example.com; HttpOnly
curl --cookie "lang=en-US; remember=§" https://example.com
GET /shop;jsessionid=«ABCDEF» HTTP/1.1
GET /?PHPSESSID=«abcdef»&a=1 HTTP/1.1
user=a session_id=§ took=3ms
GET /login?user=a&password=«letmein» HTTP/1.1
GET /a?access_token=«letmein»&b=1 HTTP/1.1
GET /a?api_key=«letmein»
Authorization: Bearer «letmein»
authorization: basic «dXNlcjpwYXNz»
Proxy-Authorization: Basic «dXNlcjpwYXNz»
Authorization: Splunk §
headers={Authorization=Basic «dXNlcjpwYXNz», Host=a}
msg="password=§ was refused"
GET /blob?sv=1&sig=«§%3D»
X-Api-Key: «letmein»
sent Bearer § to the server
level=info user=a password=§ took=3ms
body={"user":"a","password":"«letmein»"}
params={'password': '«letmein»'}
connecting with Server=a;Password=«ab,§»;
https://hooks.slack.com/services/«T0000/B0000/§»
https://discord.com/api/webhooks/«1234567890/§»
https://api.telegram.org/bot«123456:§»
«hf_§¶» «npm_§¶» «whsec_§¶» «rk_live_§¶» «xapp-1-§» «SG.¶.§¶» «github_pat_¶_§¶»
«AKIAIOSFODNN7EXAMPLE» «ASIAIOSFODNN7EXAMPLE» «sk-ant-§¶» «pypi-Ag§¶»
== app.php
define('DB_PASSWORD', '«letmein»');
define( 'AUTH_KEY', '«a b|c»' );
$config['password'] = '«it\'s §»';
return ['password' => '«letmein»'];
== app.py
SECRET_KEY = '«django-insecure-#a(§»'
password: str = "«letmein»"
connect(user="a", password="«letmein»")
SECRET_KEY = (⏎    "«letmein»"⏎)
API_KEY = b"«letmein»"
TOKEN = "§"
os.environ.get("DB_PASSWORD", "«letmein»")
headers = {"Authorization": "Bearer «letmein»"}
DSN = "host=a password=«letmein» dbname=b"
DSN = "Password=«my §»;Server=a"
== App.java
private static final String DB_PASSWORD = "«letmein»";
source.setPassword("«letmein»");
properties.put("password", "«letmein»");
if (password.equals("§")) {
String url = "jdbc:mysql://h/db?user=a&password=«letmein»";
== app.js
const apiKey =⏎  `«letmein»`;
const secret = process.env.JWT_SECRET || '§';
auth: {user: 'a', pass: '«letmein»'}
== app.go
var jwtKey = []byte("«letmein»")
password := "«letmein»"
var password string = "«letmein»"
sql.Open("mysql", "root:«letmein»@tcp(db)/main")
== app.rs
const API_KEY: &'static str = "«letmein»";
== App.cs
public string Password { get; set; } = "«letmein»";
var c = @"Server=a;Password=«my §»;";
== app.c
#define WIFI_PASSWORD "«letmein»"
char password[] = "«letmein»";
== users.sql
CREATE USER 'a'@'%' IDENTIFIED BY '«it''s §»';
alter user a identified with mysql_native_password by '«letmein»';
CREATE USER a IDENTIFIED BY §;
CREATE ROLE a WITH ENCRYPTED PASSWORD '«letmein»';
CREATE LOGIN a WITH PASSWORD = N'«letmein»';
SET PASSWORD FOR 'a'@'h' = '«letmein»';
UPDATE users SET `password` = PASSWORD('«letmein»');
"""

SHOWN = r"""
== package.json
{"minipass": "^7.1.3", "jsonwebtoken": "^9.0.2", "js-tokens": "^3.0.0 || ^4.0.0"}
{"registry-auth-token": "5.0.2", "@inquirer/password": ">=1.2 <2", "secret": "workspace:*"}
{"integrity": "sha512-a1B2c3D4e5F6/Pw==", "b": "sha1-a1B2c3D4e5F6Pw=", "c": "d"}
{"forgotPassword": "Forgot your password?", "password": "Password", "apiKey": "Your API key"}
{"password": "Пароль", "newPassword": "Mot de passe", "oldPassword": "请输入密码"}
{"invalidToken": "The link has expired", "confirmPassword": "Type it once more."}
{"prompt": "Enter password: ", "url": "/login?password=", "next": "a"}
{"max_tokens": 4096, "token_type": "Bearer", "token_url": "https://example.com/oauth2/token"}
{"key": "user.name2", "publicKey": "Zq7hunter2Xv9w", "author": "user123"}
{"password": {"type": "string", "minLength": 8}}
== yarn.lock
  integrity sha512-a1B2c3D4e5F6/Pw==
jsonwebtoken@^9.0.2:⏎  dependencies:⏎    minipass "^7.1.3"
== pyproject.toml
tiktoken = "^0.7.0"
tiktoken = { version = "0.7", optional = true }
dependencies = ["tiktoken==0.7.0", "tiktoken>=0.7"]
== main.tf
password = var.db_password
password = random_password.db.result
== ci.yml
permissions:⏎  id-token: write
token: ${{ secrets.GITHUB_TOKEN }}
password: "{{ vault_password }}"
password: !Ref DbPassword
password: <%= ENV["DB_PASSWORD"] %>
secrets: inherit
secrets:⏎  - db_password
key: ${{ runner.os }}-node-${{ hashFiles('a') }}
secretKeyRef:⏎  name: db⏎  key: password
secretName: tls-2024
POSTGRES_PASSWORD_FILE: /run/secrets/db
private_key: /etc/ssl/site.key
run: docker login --password-stdin registry
resolution: {integrity: sha512-a1B2c3D4e5F6Pw==}
jsonwebtoken: 9.0.2
== site.conf
proxy_pass http://backend;
fastcgi_pass unix:/run/php8.sock;
uwsgi_pass django;
proxy_set_header Authorization $http_authorization;
ssl_certificate_key /etc/ssl/site.key;
PasswordAuthentication no
password_encryption = scram-sha-256
Password Min Length = 8
# Change the password here
# Password for the database
url = https://api.example.com:8443?email=bob@example.com
== start.sh
export DB_PASSWORD="$1"
PASSWORD=$(cat /run/secrets/db)
TOKEN=`cat file`
mysql -u root -p"$password" main
mysql -u root -p main
mkdir -p a && ssh -p 22 host
docker run -p 3306:3306 mysql
curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS" https://example.com
read -p "Password: " password
echo Enter the password now
cd $PWD && ls
== items.xml
<!-- Noblesse Gate Pass ==>items -->
<item name="Olympiad Token" value="a"/><key cmd="1" key="2"/>
<region>ASIAANDPACIFICREGION</region>
<string name="password">Password</string>
<string name="forgot_password">Forgot it?</string>
<password>${env.DB_PASSWORD}</password>
== config.yaml
kind: ConfigMap⏎data:⏎  DATABASE_HOST: db1234
kind: SealedSecret⏎data:⏎  a: b
subjects:⏎- kind: Secret⏎  name: a⏎data:⏎  b: c
secrets:⏎  db:⏎    file: ./db1.txt⏎    name: db-2026
== package-lock.json
{"@inquirer/password": {"integrity": "sha512-a1B2c3D4e5F6", "bin": "cli-2.js"}}
== auth.php
'passwords' => 'users',
$db = mysqli_connect($host, $user, $password, "shop");
$db = mysqli_connect("localhost", "root", "", "shop");
== export.xml
<wp:meta_key><![CDATA[_oembed_9f86d081884c7d659a2feaa0c55ad015]]></wp:meta_key>
== lang/de/auth.php
'password' => 'Das Passwort ist falsch.', 'new_password' => 'Neu',
== password_policy.txt
strict
== release.txt
v1-2026
== recipe.ini
salt = 5
pin = 13
session_timeout = 30
session_id = 42
== notes.md
[文章](https://mp.weixin.qq.com/s?__biz=a&token=1234567890&lang=zh_CN)
OLD_PASSWORD：在5.7.5中删除
password = the one that Anna gave you
token = Encoding.UTF8.GetString(a).Replace("b", "")
Cookie: theme=dark; lang=en-US
Send Authorization: Bearer <token> or Authorization: Bearer YOUR_TOKEN.
The Bearer scheme is identified by its name, and the --password option asks for one.
connect(user=name, password=password)
== app.py
password = form.get("password")
password = getpass("Password: ") or "unknown"
PASSWORD = "password"
fields = ["password", "email2"]
url = "/login?password=" + password + "&a=b"
url = f"/login?password={password}&token={tokens[0]}"
next_token = "identifier"
connect(password=password1)
== app.js
const uri = `mongodb://${user}:${encodeURIComponent(pw)}@${host}`;
input.type = hidden ? 'password' : 'text';
headers.Authorization = 'Bearer ' + token;
headers = {Authorization: `Bearer ${token}`};
const labels = {password: 'Enter your password'};
const pem = '-----BEGIN PRIVATE KEY-----\n' + body + '\n-----END PRIVATE KEY-----';
== users.sql
CREATE TABLE a (`password` varchar(45) NOT NULL DEFAULT '', PRIMARY KEY (`login`));
UPDATE a SET password = ? WHERE token = :token;
INSERT INTO a VALUES ('password','text'),('/a?token=','b');
"""


def files_of(table):
    """{path: form}, with a folder for each form."""
    files = {}
    for number, line in enumerate(table.strip().split("\n")):
        if line.startswith("== "):
            name = line[3:]
        else:
            files[f"{number}/{name}"] = line.replace("⏎", "\n") + "\n"
    return files


def as_written(form):
    return re.sub("[«»]", "", form).replace("§", SECRET).replace("¶", LONG)


def as_served(form):
    return re.sub("«.*?»|§", "[masked]", form)


def served(client, path):
    return client.call("read_file", path=f"data/{path}").payload


def test_each_secret_is_masked_and_nothing_around_it(project):
    forms = files_of(MASKED)
    files = {path: as_written(form) for path, form in forms.items()}
    client = project(files)
    assert {path: served(client, path) for path in forms} == {
        path: as_served(form) for path, form in forms.items()
    }
    unmasked = project(files, mask_secrets=False)
    assert {path: served(unmasked, path) for path in files} == files, "Control"


def test_what_is_no_secret_is_shown(project):
    files = files_of(SHOWN)
    client = project(files)
    assert {path: served(client, path) for path in files} == files


@pytest.mark.parametrize(
    "name",
    [
        *("db.properties.1", "db.properties.rpmsave", "db.properties_bak", "db.ini~"),
        *("db.conf.2024-01-05", "prod.tfvars", "start.sh", "Dockerfile.prod", "app.service"),
    ],
)
def test_copies_and_kin_of_settings_files_are_masked(project, name):
    assert served(project({name: "DB_PASSWORD=letmein\n"}), name) == "DB_PASSWORD=[masked]\n"


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.json", '{"password": "«§»", "a": 1}'),
        ("a.json", '{"passwords": [«"§"»], "a": 1}'),
        ("a.yaml", "password: «§»\na: 1"),
        ("a.xml", "<password>«§»</password>"),
        ("a.ini", "url=db;password=«§»;a=1"),
        ("a.log", "GET /?password=«§» 200"),
    ],
)
def test_a_long_value_is_masked_to_its_end(project, name, form):
    client = project({name: re.sub("[«»]", "", form).replace("§", "ab\\\\c+" * 40_000)})
    assert served(client, name) == as_served(form)


def spans_of(text, *syntaxes):
    return list(fm.find_secrets(text, syntaxes, fm.Clock(60)))


def test_where_a_block_ends_makes_no_difference(monkeypatch):
    text = "".join(map(as_written, files_of(MASKED).values()))
    for syntax in ("plain", "xml", "source"):
        whole = spans_of(text, syntax)
        assert len(whole) > 50 and whole == sorted(whole)
        with monkeypatch.context() as patch:
            patch.setattr(fm, "CLUE_STRETCH", 97)
            assert spans_of(text, syntax) == whole


OVER_LINES = r"(?i)PRIVATE KEY|\|---|(password|secret|token|cookie|api_key)s?\W*([\n{]|$)"


@pytest.mark.parametrize("syntaxes", [(), ("jsonl",)])
def test_a_line_of_a_log_is_judged_alone(syntaxes):
    forms = [*files_of(MASKED).values(), *files_of(SHOWN).values()]
    text = "".join(as_written(form) for form in forms if not re.search(OVER_LINES, form))
    text += '{"password":\n"a"}\n{"passwords": ["a",\n"b"]}\n--password \\\nhunter2\n'
    by_line, offset = [], 0
    for line in text.split("\n"):
        by_line += [(offset + start, offset + end) for start, end in spans_of(line, *syntaxes)]
        offset += len(line) + 1
    assert len(by_line) > 50 and spans_of(text, *syntaxes) == by_line


def test_masking_stops_at_the_deadline(monkeypatch):
    clock = fm.Clock(60)
    spans = fm.find_secrets('{"token":"w123"},' * 100_000, ["json"], clock)
    assert next(spans) == (10, 14)
    monkeypatch.setattr(clock, "take_turn", lambda: False)
    with pytest.raises(fm.Timeout):
        list(spans)


KEYS = ("password", "api_key", "token", "Authorization", "name", "value", "url", "command")
PIECES = (
    *("password=", ";Password=", "?token=", "&pwd=", "--password ", "password: ", "Bearer "),
    *('"password": "', "password='", 'password="', "IDENTIFIED BY '", "://a:", "@h", "@tcp("),
    *("curl -u a:", "mysql -p", "Authorization: ", "DB_PASSWORD", "--token", "${A", "$(", "é"),
    *(SECRET, SECRET, "a", "b=c", "x" * 150, "\n", "\t", "\\", "]]>", "-->", *" \"'`,;:&#<>[]{}"),
)


# In YAML and CSV, a quote with no partner on its line can leave it open where a string ends.
PAIRED_PIECES = (
    *(piece for piece in PIECES if not re.search("[\"'\n]", piece)),
    *(' "password": "a, b" ', " password='a]' ", ' --token "a;b" ', " IDENTIFIED BY 'a' "),
)


def random_rows(chance, syntax):
    pieces = PAIRED_PIECES if syntax in ("yaml", "csv") else PIECES

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(1, 6)))

    return [{key: text() for key in chance.sample(KEYS, 3)} for _ in range(chance.randint(1, 3))]


def as_json(rows, chance):
    return json.dumps(rows, indent=chance.choice([None, 1]), separators=(",", ":"))


def as_yaml(rows, chance):
    style = chance.choice([None, None, '"', "'", "|"])
    flow = chance.choice([False, False, True])
    return yaml.safe_dump(rows, default_style=style, default_flow_style=flow, width=10_000)


def as_xml(rows, chance):
    root = ElementTree.Element("rows")
    for row in rows:
        if chance.random() < 0.5:
            ElementTree.SubElement(root, "row", row)
        else:
            element = ElementTree.SubElement(root, "row")
            for key, value in row.items():
                ElementTree.SubElement(element, key).text = value
    return ElementTree.tostring(root, "unicode")


def as_toml(rows, chance):
    tables = [[f"{key} = {json.dumps(value)}" for key, value in row.items()] for row in rows]
    if chance.random() < 0.5:
        return "".join("[[rows]]\n" + "\n".join(pairs) + "\n" for pairs in tables)
    return "rows = [" + ", ".join("{" + ", ".join(pairs) + "}" for pairs in tables) + "]"


def as_csv(rows, chance):
    written = io.StringIO()
    delimiter = chance.choice(",;\t")
    csv.writer(written, delimiter=delimiter, lineterminator="\n").writerows(map(dict.values, rows))
    return f"a{delimiter}b{delimiter}c\n{written.getvalue()}"


def as_sql(rows, _):
    cells = [
        [value.replace("\\", "/").replace("'", "''") for value in row.values()] for row in rows
    ]
    return "VALUES " + ",".join("('" + "','".join(row) + "')" for row in cells)


def from_toml(text):
    return pytest.importorskip("tomllib").loads(text)["rows"]


def from_xml(text):
    return [[*row.attrib, *(cell.tag for cell in row)] for row in ElementTree.fromstring(text)]


def from_csv(text):
    return list(csv.reader(io.StringIO(text), delimiter=text[1], strict=True))


def from_sql(text):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        return database.execute(text).fetchall()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("syntax", "write", "parse"),
    [
        ("json", as_json, json.loads),
        ("yaml", as_yaml, yaml.safe_load),
        ("xml", as_xml, from_xml),
        ("toml", as_toml, from_toml),
        ("csv", as_csv, from_csv),
        ("sql", as_sql, from_sql),
    ],
)
def test_masking_keeps_a_file_well_formed(syntax, write, parse):
    """With a number in place of each secret, the file has as many rows and cells as before."""
    chance, masked_files = random.Random(1), 0
    for _ in range(300):
        text = write(random_rows(chance, syntax), chance)
        pieces, done = [], 0
        for start, end in spans_of(text, syntax):
            if start >= done:
                pieces += [text[done:start], "7"]
            done = max(done, end)
        masked = "".join([*pieces, text[done:]])
        masked_files += masked != text
        assert list(map(len, parse(masked))) == list(map(len, parse(text))), text
    assert masked_files > 30
