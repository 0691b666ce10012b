//! JSON and bids are held to what gRPC is: tokens, TLS, limits and draining. And no web page can send them.

use rustix::process::Signal;

use super::*;
use crate::access::certify;
use crate::limits::{assert_goes_on, capped};

#[test]
fn a_web_page_reaches_no_server_that_has_no_tokens() {
    let site = ann_and_bob();
    let server = site.serve();
    let erase = json!({"ids": [format!("gaid:{ANN}")]}).to_string();
    let send = |start: &str, headers: &[&str]| Http::open(&server).send(start, headers, &erase).receive();
    for path in ["/segmentd.v1.AdminService/Erase", BID] {
        let start = format!("POST {path}");
        for kind in
            ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data", "text/plain; application/json"]
        {
            send(&start, &[&format!("Content-Type: {kind}")]).assert(415, "application/json");
        }
        send(&start, &[]).assert(415, "application/json");
        send(&start, &[JSON, "Origin: http://localhost:3000"]).assert(403, "Origin");
        for host in ["rebound.example:50051", "localhost.rebound.example", "127.0.0.1.rebound.example"] {
            send(&start, &[JSON, &format!("Host: {host}")]).assert(403, "localhost");
        }
        for method in ["OPTIONS", "GET"] {
            let refusal = send(&format!("{method} {path}"), &[JSON]);
            assert!(refusal.status == 405 && !refusal.headers.contains("access-control"), "{refusal:?}");
        }
    }
    assert_eq!(server.segments(ANN), "1");
    send("POST /segmentd.v1.AdminService/Erase", &[JSON, "Host: localhost:1"]).assert(200, "erased");
    assert_eq!(server.segments(ANN), "");
}

#[test]
fn a_body_that_is_huge_deep_or_malformed_is_refused_with_its_cause() {
    let site = ann_and_bob();
    let server = site.serve();
    for path in [LOOKUP, BID] {
        let send =
            |headers: &[&str], body: &[u8]| Http::open(&server).send(&format!("POST {path}"), headers, body).receive();
        // None of it is sent, so the refusal cannot have waited for it.
        send(&[JSON, "Content-Length: 99999999999"], b"").assert(400, "out_of_range");
        send(&[JSON, "Content-Encoding: gzip"], &gzip(vec![b' '; 5 << 20])).assert(400, "out_of_range");
        send(&[JSON, "Content-Encoding: br"], b"{}").assert(501, "gzip");
        for nested in ["[", r#"{"ids":"#, r#"{"user":{"ext":"#] {
            send(&[JSON], format!(r#"{{"ids":{}"#, nested.repeat(200_000)).as_bytes()).assert(400, "invalid_argument");
        }
        for body in [&b"{"[..], b"[]", b"\xff", b"{}{}"] {
            send(&[JSON], body).assert(400, "cannot be read");
        }
        let body = if path == BID { include_str!("bid.json").into() } else { about_ann() };
        send(&[JSON, "Content-Encoding: gzip"], &gzip(&body)).assert(200, r#""1""#);
        send(&["Content-Type: Application/JSON; charset=utf-8"], format!("\u{feff}{body}").as_bytes())
            .assert(200, r#""1""#);
        send(&[JSON, "Connect-Timeout-Ms: 0"], body.as_bytes()).assert(504, "deadline_exceeded");
    }
    post(&server, LOOKUP, json!({"account": ACCOUNT, "ids": vec!["ip:1.1.1.1"; 65]})).assert(400, "64");
    post(&server, LOOKUP, json!({"account": ACCOUNT, "privcy": {"lmt": true}})).assert(400, "privcy");
    let refusal = post(&server, &format!("/openrtb/{}", "a".repeat(513)), "{}");
    assert!(refusal.headers.contains("connection: close"));
    refusal.assert(400, "512 bytes");
    let in_latin_1 = [br#"{"site": {"name": "caf"#, &b"\xe9\"},"[..], &include_bytes!("bid.json")[1..]].concat();
    Http::open(&server).send(&format!("POST {BID}/"), &[JSON], in_latin_1).receive().assert(200, FEED);
    post(&server, BID, json!({"openrtb": {"ver": "3.0"}})).assert(400, "OpenRTB 3");
    post(&server, "/segmentd.v1.LookupService/StreamLookup", "{}").assert(404, "no such unary call");
}

#[test]
fn bodies_that_never_end_stay_within_the_one_bound() {
    let (_site, server) = capped();
    let (start, body) = (format!("POST {BID}"), vec![b' '; 3 << 20]);
    let stall = |_| {
        let mut connection = Http::open(&server);
        connection.send(&start, &[JSON, "Content-Length: 4000000"], &body);
        connection
    };
    let _stalled = Vec::from_iter((0..200).map(stall));
    assert_goes_on(&server, 480);
    post(&server, BID, "{}").assert(200, "campaigns");
}

#[test]
fn a_call_that_is_on_its_way_at_a_shutdown_is_answered_and_an_aged_connection_is_told_to_close() {
    let site = ann_and_bob();
    let mut server = Server::start(site.command("serve").args(["--max-connection-age", "1s"]), &site);
    server.wait_ready();
    let (start, body, mut aged) = (format!("POST {LOOKUP}"), about_ann(), Http::open(&server));
    wait_until("the connection has aged", || {
        let answer = aged.send(&start, &[JSON], &body).receive();
        answer.assert(200, FEED);
        answer.headers.contains("connection: close")
    });

    let mut slow = Http::open(&server);
    slow.send(&start, &[JSON], &body).receive().assert(200, FEED);
    slow.send(&start, &[JSON, &format!("Content-Length: {}", body.len())], &body[..9]);
    server.signal(Signal::TERM);
    wait_until("it stops listening", || TcpStream::connect(&server.grpc).is_err());
    slow.0.get_mut().write_all(&body.as_bytes()[9..]).unwrap();
    let answer = slow.receive();
    answer.assert(200, FEED);
    assert!(answer.headers.contains("connection: close"));
    drop((slow, aged));
    assert_eq!(server.wait_exit(), Some(0));
}

#[test]
fn curl_is_a_client_over_both_versions_of_http_with_and_without_tls() {
    let Some(curl) = on_path(&["curl"]) else { return };
    for (scheme, versions) in [("http", ["--http1.1", "--http2-prior-knowledge"]), ("https", ["--http1.1", "--http2"])]
    {
        let site = ann_and_bob();
        certify(&site, "ours", "server");
        site.settings(if scheme == "https" { "[tls]\ncertificate = 'server.pem'\nkey = 'server.key'" } else { "" });
        let server = Server::start(&mut site.command("serve"), &site);
        server.wait_ready();
        for (version, number) in versions.into_iter().zip(["1.1", "2"]) {
            let send = |path: &str, more: &[&str]| {
                let mut command = isolated(&curl);
                command
                    .args(["-sS", version, "-w", " %{http_code} %{http_version}", "--cacert"])
                    .arg(site.path("ours-ca.pem"));
                run(command.args(more).arg(format!("{scheme}://{}{path}", server.grpc)))
            };
            let ok = format!(" 200 {number}");
            send(LOOKUP, &["-H", JSON, "-d", &about_ann()]).assert(0, r#""segmentIds":["1"]"#).assert(0, &ok);
            let in_chunks = ["-H", JSON, "-H", "Transfer-Encoding: chunked", "-d", include_str!("bid.json")];
            send(BID, &in_chunks).assert(0, r#"[{"id":"1"}]"#).assert(0, &ok);
            send("/segmentd.v1.AdminService/Status", &["-H", JSON, "-d", "{}"]).assert(0, FEED).assert(0, &ok);
            (0..20).for_each(|_| _ = send(LOOKUP, &["-d", &about_ann()]).assert(0, " 415 "));
            send(LOOKUP, &["-H", JSON, "-H", "Host: rebound.example", "-d", "{}"]).assert(0, " 403 ");
        }
    }
}
