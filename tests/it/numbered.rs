//! Answers as numbers: whatever dictionary a caller holds, it reads what a plain answer says.

use segmentd::grpc::proto::*;

use crate::asking::*;
use crate::harness::*;

fn dictionary(server: &Server, account: &str) -> GetDictionaryResponse {
    let client = server.client();
    client.wait(client.lookups().get_dictionary(GetDictionaryRequest { account: account.into() })).unwrap()
}

fn listed(dictionary: &GetDictionaryResponse) -> Vec<&str> {
    dictionary.feeds.iter().flat_map(|feed| &feed.segment_ids).map(String::as_str).collect()
}

/// Ann's segments as `NUMBERED / NAMED`, and whether the dictionary was used, and is outdated. A batch, a stream and a
/// single call must agree.
#[track_caller]
fn ask(server: &Server, account: &str, held: &GetDictionaryResponse) -> (String, bool, bool) {
    let (client, dictionary) = (server.client(), held.name.clone());
    let request = LookupRequest { dictionary: dictionary.clone(), ..question(account, &[gaid(ANN)]) };
    let answer = client.wait(client.lookups().lookup(request.clone())).unwrap();
    let requests = tokio_stream::iter([request.clone(), question(account, &[gaid(ANN)]), request]);
    let mut stream = client.wait(client.lookups().stream_lookup(requests)).unwrap();
    let [first, plain, last] = [(); 3].map(|()| client.block_on(stream.message()).unwrap().unwrap());
    assert!(first == answer && last == answer && plain.numbers.is_empty() && plain.dictionary.is_empty());

    let request = BatchLookupRequest { account: account.into(), ids: vec![gaid(CAT), gaid(ANN)], dictionary };
    let batch = client.wait(client.lookups().batch_lookup(request)).unwrap();
    let ann = Listener { feeds: answer.feeds.clone(), numbers: answer.numbers.clone() };
    assert_eq!(batch.listeners, [Listener::default(), ann]);
    assert_eq!((&batch.dictionary, batch.dictionary_outdated), (&answer.dictionary, answer.dictionary_outdated));

    let is_used = answer.dictionary == held.name;
    assert!(is_used || (answer.dictionary.is_empty() && answer.numbers.is_empty()));
    let mut numbered = Vec::from_iter(answer.numbers.iter().map(|number| listed(held)[*number as usize]));
    numbered.sort();
    (format!("{} / {}", numbered.join(","), joined(&answer.feeds)), is_used, answer.dictionary_outdated)
}

fn two_feeds(first_row: &str) -> (Site, Server) {
    let site = Site::new();
    site.settings(BOTH_FEEDS);
    site.deliver(TAXONOMY, "1\tOne\t1\tActive\n2\tTwo\t1\tInactive\n3\tThree\t1\tActive\n4\tFour\t1\tActive\n");
    site.deliver(&triton("full.20270101.001.gaid"), format!("{BOB}\t{first_row}\n{ANN}\t1,2,77,3"));
    site.deliver(&shoes("aaid", 1), format!("{BOB}\tclogs\n{ANN}\tboots"));
    let server = site.serve();
    (site, server)
}

#[test]
fn a_dictionary_has_only_what_is_served_and_stays_good_as_segments_are_added() {
    let (site, server) = two_feeds("77,2,3,1");
    let first = dictionary(&server, ACCOUNT);
    assert_eq!(listed(&first), ["clogs", "boots", "3", "1"]);
    assert_eq!(ask(&server, ACCOUNT, &first), ("1,3,boots / ".into(), true, false));

    site.deliver(&shoes("aaid", 2), format!("{ANN}\tskates"));
    site.deliver(&triton("inc.20270102.001.gaid"), format!("+{ANN}\t4"));
    assert_eq!(server.reload().code, 0);
    assert_eq!(ask(&server, ACCOUNT, &first), ("1,3,boots / 4,skates".into(), true, true));
    assert_eq!(ask(&server, ACCOUNT, &dictionary(&server, ACCOUNT)), ("1,3,4,boots,skates / ".into(), true, false));

    server.run(&["erase", &gaid(ANN)]).assert(0, "Erased");
    assert_eq!(ask(&server, ACCOUNT, &first).0, " / ");
}

#[test]
fn a_dictionary_that_does_not_fit_is_never_used() {
    let ((site, server), (_other_site, other)) = (two_feeds("77,2,3,1"), two_feeds("1,3"));
    let (own, in_words) = (dictionary(&server, ACCOUNT), (" / 1,3,boots".to_owned(), false, true));
    assert_eq!(ask(&server, ACCOUNT, &dictionary(&other, ACCOUNT)), in_words);
    assert_eq!(ask(&server, ACCOUNT, &dictionary(&server, SHOES)), in_words);
    for at in 0..own.name.len() {
        let mut spoiled = own.clone();
        spoiled.name[at] ^= 1;
        assert_eq!(ask(&server, ACCOUNT, &spoiled), in_words);
    }

    site.deliver(&TAXONOMY.replace("20270101", "20270102"), "3\tThree\t1\tInactive\n");
    assert_eq!(server.reload().code, 0);
    assert_eq!(ask(&server, ACCOUNT, &own), (" / 1,boots".into(), false, true));
    assert_eq!(listed(&dictionary(&server, ACCOUNT)), ["clogs", "boots", "1"]);
}

#[test]
fn a_replica_has_its_loaders_dictionary() {
    let site = Site::with_taxonomy();
    site.deliver(&triton("full.20270101.001.gaid"), format!("{ANN}\t3,1"));
    let loader = Server::start(site.command("serve").arg("--publish").arg(site.path("out")), &site);
    loader.wait_ready();
    let mut follow = segmentd();
    follow.args(["serve", "--now", &site.now, "--follow"]).arg(site.path("out")).arg("--data").arg(site.path("copy"));
    let replica = Server::start(&mut follow, &site);
    wait_until("it has the feed", || replica.client().lookup(ACCOUNT, &[]).is_ok());
    assert_eq!(dictionary(&replica, ACCOUNT), dictionary(&loader, ACCOUNT));
    assert_eq!(ask(&replica, ACCOUNT, &dictionary(&loader, ACCOUNT)), ("1,3 / ".into(), true, false));
}
