//! Tokens, TLS and what is never written down, through the real binary.

use base64::Engine;
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use segmentd::grpc::proto::{DESCRIPTORS, LookupRequest};
use tonic::Code;

use crate::asking::*;
use crate::harness::*;

/// As much of `descriptor.proto` as lists the calls.
#[derive(Message)]
struct Files {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "6")]
    services: Vec<Service>,
}

#[derive(Message)]
struct Service {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    methods: Vec<Method>,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
}

struct Token {
    text: String,
    settings: String,
}

fn token(args: &[&str]) -> Token {
    let made = run(segmentd().args(["token", "--json"]).args(args)).json();
    Token { text: made["token"].as_str().unwrap().into(), settings: made["settings"].as_str().unwrap().into() }
}

/// A site with three clients: the account's own, another account's, and an admin.
fn guarded() -> (Site, [Token; 3]) {
    let site = with_ann();
    let tokens =
        [token(&["own", "--account", ACCOUNT]), token(&["other", "--account", "9"]), token(&["oncall", "--admin"])];
    site.settings(&tokens.iter().map(|token| &*token.settings).collect::<String>());
    (site, tokens)
}

fn with_ann() -> Site {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t1"));
    site.deliver(&shoes("aaid", 1), format!("{ANN}\tboots"));
    site
}

/// Every call of the proto file, as `Service/Method`.
fn calls() -> Vec<String> {
    let services = Files::decode(DESCRIPTORS).unwrap().files.into_iter().flat_map(|file| file.services);
    let named =
        |service: Service| service.methods.into_iter().map(move |call| format!("{}/{}", service.name, call.name));
    let calls: Vec<_> = services.flat_map(named).collect();
    assert!(calls.len() >= 13);
    calls
}

/// Makes any call, with [`ACCOUNT`] as its first field. It returns the status if that is about the token.
fn refusal(server: &mut Server, token: &str, call: &str) -> Option<Code> {
    server.token = token.into();
    let client = server.client();
    let mut grpc = tonic::client::Grpc::new(client.channel());
    let outcome = client.block_on(async {
        grpc.ready().await.unwrap();
        let (path, codec) = (format!("/segmentd.v1.{call}"), tonic_prost::ProstCodec::<LookupRequest, ()>::default());
        grpc.unary(client.request(question(ACCOUNT, &[])), path.parse().unwrap(), codec).await
    });
    let code = outcome.err().map_or(Code::Ok, |status| status.code());
    if !call.ends_with("/StreamLookup") {
        let request =
            if call.starts_with("Lookup") || call.starts_with("Audience") { r#"{"account": "12345"}"# } else { "{}" };
        let status = crate::bid_time::post(server, &format!("/segmentd.v1.{call}"), request).status;
        let is_refused = [Code::Unauthenticated, Code::PermissionDenied].map(|refusal| code == refusal);
        assert_eq!([status == 401, status == 403], is_refused, "{call} as JSON");
    }
    assert!(![Code::Unimplemented, Code::Internal, Code::Unknown].contains(&code), "{call}: {code:?}");
    if call.ends_with("/StreamLookup") && code == Code::Ok {
        let answer = Stream::open(server).ask(ACCOUNT, &gaid(ANN)).unwrap();
        return (answer.error.starts_with("PERMISSION_DENIED") && answer.feeds.is_empty())
            .then_some(Code::PermissionDenied);
    }
    [Code::Unauthenticated, Code::PermissionDenied].contains(&code).then_some(code)
}

fn page(server: &Server, token: &str) -> (u16, String) {
    let password = base64::engine::general_purpose::STANDARD.encode(format!("any:{token}"));
    server.get("/", &[&format!("Authorization: Basic {password}")])
}

#[test]
fn every_call_refuses_no_token_a_wrong_one_and_another_accounts() {
    let (site, [own, other, admin]) = guarded();
    let mut server = site.serve();
    let hash = hex::encode(segmentd::access::hash_token(admin.text.as_bytes()).0);
    for call in calls() {
        for wrong in ["", "sgd_wrong", &hash, &admin.text[..admin.text.len() - 1]] {
            assert_eq!(refusal(&mut server, wrong, &call), Some(Code::Unauthenticated), "{call}");
        }
        assert_eq!(refusal(&mut server, &other.text, &call), Some(Code::PermissionDenied), "{call}");
        assert_eq!(refusal(&mut server, &admin.text, &call), None, "{call}");
        let for_own = refusal(&mut server, &own.text, &call);
        match call.split_once('/').unwrap().0 {
            "LookupService" => assert_eq!(for_own, None, "{call}"),
            "AdminService" | "WriteService" => assert_eq!(for_own, Some(Code::PermissionDenied), "{call}"),
            _ => {}
        }
    }
    assert_eq!(server.segments(ANN), "1");
    // Whether another account exists is not given away.
    assert_fails(server.client().lookup("404", &[]), "PERMISSION_DENIED");
    server.token.clear();
    assert!(is_serving(&server.client()));
    assert_eq!(
        ["/health/live", "/health/ready", "/metrics", "/"].map(|path| server.get(path, &[]).0),
        [200, 200, 200, 401]
    );
    assert_eq!([&own, &admin].map(|token| page(&server, &token.text).0 == 200), [false, true]);
}

#[test]
fn allow_anonymous_opens_lookups_and_nothing_else() {
    let (with_clients, [.., admin]) = guarded();
    for (site, admin_refusal) in [(with_clients, None), (with_ann(), Some(Code::Unauthenticated))] {
        let mut server = Server::start(site.command("serve").arg("--allow-anonymous"), &site);
        server.wait_ready();
        for call in calls() {
            let is_open =
                ["Lookup", "/IsMember", "/Match", "/GetDictionary"].iter().any(|ending| call.ends_with(ending));
            assert_eq!(refusal(&mut server, "", &call), (!is_open).then_some(Code::Unauthenticated), "{call}");
        }
        assert_eq!(server.segments(ANN), "1");
        assert!([401, 403].contains(&server.get("/", &[]).0));
        assert_eq!(refusal(&mut server, &admin.text, "AdminService/Reload"), admin_refusal);
    }
}

#[test]
fn it_will_not_leave_loopback_without_clients() {
    let site = with_ann();
    // The data folder cannot be made, so no socket is opened even if the refusal is missing.
    site.write("data", "");
    for flag in ["--listen", "--http-listen"] {
        run(site.command("serve").args([flag, "0.0.0.0:0"])).assert(2, "--allow-anonymous");
    }
}

#[test]
fn a_scan_rereads_tokens_and_contracts_for_open_streams_and_keeps_faulty_ones_out() {
    let (site, [own, other, admin]) = guarded();
    let mut server = site.serve();
    server.token = own.text.clone();
    let mut stream = Stream::open(&server);
    server.token = admin.text.clone();
    let mut after = |settings: &[&str], code, words| {
        site.settings(&settings.concat());
        server.reload().assert(code, words);
        stream.ask(ACCOUNT, &gaid(ANN)).map(|answer| joined(&answer.feeds) + &answer.error).map_err(|end| end.code())
    };
    assert_eq!(after(&[&admin.settings, &own.settings], 0, "").unwrap(), "1");
    assert_eq!(after(&[&admin.settings, &own.settings, BOTH_FEEDS], 0, "").unwrap(), "1,boots");
    assert_eq!(after(&[&admin.settings, "surprise = 1"], 1, "the old ones stay").unwrap(), "1,boots");
    let moved = own.settings.replace(&format!("\"{ACCOUNT}\""), "\"9\"");
    assert!(after(&[&admin.settings, &moved], 0, "").unwrap().starts_with("PERMISSION_DENIED"));
    assert_eq!(after(&[&admin.settings, &other.settings], 0, ""), Err(Code::Unauthenticated));
}

/// Writes NAME-ca.pem, and a certificate for loopback that it has signed as `file`.pem and `file`.key.
pub fn certify(site: &Site, name: &str, file: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    site.write(&format!("{name}-ca.pem"), authority.pem());
    site.write(&format!("{file}.pem"), certificate.pem());
    site.write(&format!("{file}.key"), key.serialize_pem());
}

#[test]
fn tls_and_client_certificates_are_checked_and_reread() {
    let site = with_ann();
    [("old", "server"), ("clients", "friend"), ("strangers", "stranger")]
        .iter()
        .for_each(|(name, file)| certify(&site, name, file));
    let tls = "[tls]\ncertificate = 'server.pem'\nkey = 'server.key'\n";
    site.settings(tls);
    let server = Server::start(site.command("serve").args(["--scan-interval", "1h"]), &site);
    server.wait_ready();
    let ask = |command: &str| {
        let mut asking = segmentd();
        run(asking.current_dir(site.path("")).args(command.split(' ')).args(["--server", &server.grpc]))
    };
    let lookup = |flags: &str| ask(&format!("lookup --account {ACCOUNT} gaid:{ANN} {flags}"));
    lookup("--tls-ca old-ca.pem").assert(0, "12345: 1");
    lookup("--tls-ca strangers-ca.pem").assert(1, "certificate");
    lookup("--json").assert(1, "TLS");

    site.write("server.key", "half a key");
    ask("reload --tls-ca old-ca.pem").assert(1, "server.key");
    site.settings("");
    ask("reload --tls-ca old-ca.pem").assert(1, "change only with a restart");
    certify(&site, "new", "server");
    site.settings(&format!("{tls}client_ca = 'clients-ca.pem'"));
    ask("reload --tls-ca old-ca.pem").assert(0, "Nothing new");

    lookup("--tls-ca new-ca.pem --tls-cert friend.pem --tls-key friend.key").assert(0, "12345: 1");
    lookup("--tls-ca old-ca.pem --tls-cert friend.pem --tls-key friend.key").assert(1, "certificate");
    assert_eq!(lookup("--tls-ca new-ca.pem --tls-cert stranger.pem --tls-key stranger.key").code, 1);
    assert_eq!(lookup("--tls-ca new-ca.pem").code, 1);
}

#[test]
fn no_raw_id_or_token_is_stored_logged_or_shown() {
    let (site, [own, _, admin]) = guarded();
    let (cookie, ip) = ("a-crumb-of-a-cookie", "203.0.113.77");
    site.deliver(&triton("full.20270101.001.cookie"), format!("{cookie}\t2"));
    site.deliver(&triton("full.20270101.001.ip"), format!("{ip}\t3"));
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{BOB}\t4\n{CAT}\t5\n+{CAT},5"));
    site.deliver(&triton("full.20270102.001.idfa"), format!("{CAT};1"));
    let mut server = Server::start(site.command("serve").env("SEGMENTD_LOG", "trace"), &site);
    server.wait_ready();
    let ids = [gaid(ANN), format!("cookie:{cookie}"), format!("ip:{ip}"), BOB.into(), format!("a{CAT}:x")];
    for token in ["sgd_mistaken", &own.text, &admin.text] {
        server.token = token.into();
        let answered = [ACCOUNT, BOB].map(|account| server.client().lookup(account, &ids).is_ok());
        assert_eq!(answered, [token != "sgd_mistaken", false]);
    }
    assert_eq!(server.client().erase(ids.into()).unwrap().erased, 4);
    site.settings(&format!("[clients.pasted]\ntoken_sha256 = [\n'{}',\n]", own.text));
    let report = server.reload();
    report.assert(1, "the old ones stay");

    let pages = [page(&server, &admin.text), server.get("/metrics", &[])].map(|(status, text)| {
        assert_eq!(status, 200);
        text
    });
    let texts = pages.into_iter().chain([server.client().status().unwrap(), report.stdout, server.log()]);
    let stored = files(&site.data()).into_iter().map(|file| std::fs::read(file).unwrap());
    let mut secrets: Vec<Vec<u8>> = [cookie, ip, "sgd_mistaken", &own.text, &admin.text].map(Vec::from).into();
    for id in [ANN, BOB, CAT] {
        let digits = id.replace('-', "");
        secrets.extend([id.into(), hex::decode(&digits).unwrap(), digits.into()]);
    }
    for bytes in texts.map(String::into_bytes).chain(stored) {
        for secret in &secrets {
            assert_eq!(memchr::memmem::find(&bytes, secret), None, "{}", String::from_utf8_lossy(secret));
        }
    }
}
