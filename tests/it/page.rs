//! The status page: in a real browser, and who may read it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use segmentd::access::hash_token;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::harness::*;

const BROWSER_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --enable-logging=stderr --dump-dom";

/// The page as Chromium has it once it has loaded.
fn browse(site: &Site, server: &Server, query: &str) -> Option<String> {
    let mut command = Command::new(on_path(&["chromium", "chromium-browser", "google-chrome"])?);
    command.args(BROWSER_FLAGS.split(' ')).arg(format!("--user-data-dir={}", site.path("browser").display()));
    command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let ran = run(command.arg(format!("http://{}/{query}", server.http)));
    assert!(!ran.stderr.contains("Content Security Policy"), "{}", ran.stderr);
    Some(ran.assert(0, "</html>").stdout.clone())
}

fn exchange(mut socket: impl Read + Write, request: &str) -> String {
    let mut response = vec![];
    let _ = socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_end(&mut response));
    String::from_utf8(response).unwrap()
}

fn connect(server: &Server) -> TcpStream {
    let socket = TcpStream::connect(&server.http).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(45))).unwrap();
    socket
}

#[test]
fn a_browser_shows_a_partners_markup_as_text() {
    let (site, held) = (Site::new(), triton("full.20270102.001.gaid"));
    let small: String = (100..300).map(|id| format!("{id}\tSmall {id}\t1\tActive\n")).collect();
    site.deliver(TAXONOMY, format!("1\t<script>document.title='run'</script>\t1.40\tActive\n{small}"));
    site.deliver(&triton("full.20261220.001.gaid"), format!("{ANN}\t1,<svg/onload=alert(1)>\n{BOB}\t1"));
    site.deliver(&held, format!("{CAT}\t1\nno\t1\nnor\t1"));
    site.deliver("<img src=x onerror=alert(1)>.txt", "?");
    let server = site.serve();

    let Some(dom) = browse(&site, &server, "") else { return };
    for shown in [
        "<title>(!) segmentd status</title>",
        "&lt;script&gt;document.title='run'&lt;/script&gt;",
        "&lt;img src=x onerror=alert(1)&gt;.txt",
        "&lt;svg/onload=alert(1)&gt;",
        "1 stale feed, 1 held delivery, 1 unrecognized delivery",
        &format!("segmentd release {held}"),
        "<title>2027-01-24: 2</title>",
        "102 more segments",
    ] {
        assert!(dom.contains(shown), "no {shown} in {dom}");
    }
    assert_eq!(dom.matches("<g ").count(), 36);
    for absent in ["<script", "<img", "<svg onload", "Small 299", ANN, "//"] {
        assert!(!dom.contains(absent), "{absent} in {dom}");
    }
    let found = browse(&site, &server, "?search=small+299").unwrap();
    assert!(found.contains("Small 299") && !found.contains("Small 100"), "{found}");
    let (_, echoed) = server.get("/?search=%22%3E%3Cscript%3E", &[]);
    assert!(!echoed.contains("<script") && echoed.contains("content-security-policy: default-src 'none';"), "{echoed}");
}

#[test]
fn with_no_clients_another_sites_name_cannot_read_it() {
    let site = Site::new();
    let server = site.serve();
    let code = |path, host| {
        exchange(connect(&server), &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n"))[9..12].to_owned()
    };
    for path in ["/", "/status.json"] {
        assert_eq!(["LOCALHOST:8080", "127.0.0.1", "[::1]:80"].map(|host| code(path, host)), ["200"; 3]);
        let others = ["example.com:8080", "127.0.0.1.example.com", "localhost.example.com", "a b"];
        assert_eq!(others.map(|host| code(path, host)), ["403"; 4]);
    }
    assert_eq!(["/metrics", "/health/ready"].map(|path| code(path, "segmentd.example.com")), ["200"; 2]);
}

#[test]
fn an_admin_reads_it_over_tls_on_the_same_port() {
    let (site, made) = (Site::new(), rcgen::generate_simple_self_signed(["segmentd.test".to_owned()]).unwrap());
    site.write("cert.pem", made.cert.pem());
    site.write("key.pem", made.signing_key.serialize_pem());
    let [admin, client] = ["a:1", "c"].map(|token| hex::encode(hash_token(token.as_bytes()).0));
    site.settings(&format!(
        "tls = {{certificate = 'cert.pem', key = 'key.pem'}}\n[clients]\n\
         a = {{token_sha256 = ['{admin}'], admin = true}}\nc = {{token_sha256 = ['{client}'], accounts = ['*']}}"
    ));
    let server = Server::start(&mut site.command("serve"), &site);
    server.wait_ready();

    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let mut config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let get = |path: &str, authorization: &str| {
        let tls = ClientConnection::new(Arc::new(config.clone()), "segmentd.test".try_into().unwrap()).unwrap();
        let request = format!("GET {path} HTTP/1.1\r\nHost: segmentd.test\r\nAuthorization: {authorization}\r\n\r\n");
        exchange(StreamOwned::new(tls, connect(&server)), &request)
    };
    let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
    assert!(get("/", &basic("anyone:a:1")).contains("Nothing is loaded yet"));
    assert!(get("/status.json", "Bearer a:1").contains(r#""ready":true"#));
    for wrong in [basic("anyone:c"), basic("a:1"), basic("a"), "Basic !".into(), String::new()] {
        for response in ["/", "/status.json"].map(|path| get(path, &wrong)) {
            assert!(response.starts_with("HTTP/1.1 401") && response.contains("www-authenticate: Basic"), "{response}");
        }
    }
}

#[test]
fn idle_and_endless_requests_are_closed_and_probes_go_on() {
    let site = Site::new();
    let server = site.serve();
    let endless = format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(100_000));
    assert!(!exchange(connect(&server), &endless).starts_with("HTTP/1.1 200"));
    let mut idle: Vec<_> = (0..300).map(|_| connect(&server)).collect();
    idle[299].write_all(b"GET / HTTP/1.1\r\n").unwrap();
    assert_eq!(server.get("/health/ready", &[]).0, 200);
    for mut socket in idle {
        socket.read_to_end(&mut vec![]).expect("the server closes it");
    }
}
