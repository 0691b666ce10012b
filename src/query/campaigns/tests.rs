//! Campaigns against worked examples and the naive evaluator, with a table of offers in place of a store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::index::OpenGates;
use super::*;
use crate::model::{Day, SegmentNo};
use crate::query::binding::{Binding, Offer, Unavailable};
use crate::query::expression::TermNo;
use crate::query::expression::naive::Naive;

const TODAY: Day = Day(100);

type Offers = BTreeMap<String, Result<Offer, Unavailable>>;

fn campaigns(targets: &[impl AsRef<str>]) -> Vec<Campaign> {
    (0..)
        .zip(targets)
        .map(|(n, target)| Campaign { id: format!("c{n}"), target: target.as_ref().into(), match_anonymous: false })
        .collect()
}

fn priced(cents: &[(&str, u64)]) -> Offers {
    let offer = |n, cents| Offer { segment: Some(SegmentNo(n)), cpm_micros: cents * 10_000, feed_expires: Day(101) };
    (0..).zip(cents).map(|(n, (name, cents))| (name.to_string(), Ok(offer(n, cents)))).collect()
}

fn matcher(targets: &[impl AsRef<str>], offers: &Offers) -> Matcher {
    let set = Arc::new(CampaignSet::compile(campaigns(targets), |_| true).unwrap());
    let resolve = |term, _: &str| *offers.get(set.terms().name(term)).unwrap_or(&Err(Unavailable::Unknown));
    let binding = Binding::new(set.terms(), resolve);
    Matcher::new(set, binding)
}

fn terms_of(matcher: &Matcher, offers: &Offers, names: &[&str]) -> Vec<TermNo> {
    let mut terms = vec![];
    for name in names {
        matcher.find_terms(name.split_once(':').unwrap().0, offers[*name].unwrap().segment.as_slice(), &mut terms);
    }
    terms
}

#[test]
fn fees_follow_the_worked_examples() {
    let offers = priced(&[("a:1", 100), ("a:2", 125), ("a:3", 100), ("b:1", 150), ("b:8", 10), ("b:9", 300)]);
    let cases = [
        ("a:1 AND a:2 AND b:1", 2_750_000, "a:1 a:2 b:1"),
        ("b:1 OR b:8 OR a:2", 1_250_000, "a:2"),
        ("a:3 OR a:1", 1_000_000, "a:3"),
        ("b:1 OR a:1 AND a:2", 1_250_000, "a:1 a:2"),
        ("a:1 AND NOT (b:8 OR b:9)", 4_000_000, "a:1 b:8 b:9"),
        ("a:1 OR NOT b:8", 100_000, "b:8"),
        ("a:1 AND (a:1 OR b:1)", 1_000_000, "a:1"),
    ];
    for (target, cpm_micros, used) in cases {
        let matcher = matcher(&[target], &offers);
        let terms = terms_of(&matcher, &offers, &["a:1", "a:2", "a:3", "b:1"]);
        let mut found = Vec::new();
        matcher.matches(&terms, TODAY, &mut Scratch::default(), |one| {
            let names: Vec<_> = one.used.iter().map(|term| matcher.set().terms().name(*term)).collect();
            found.push((one.cpm_micros, names.join(" ")));
        });
        assert_eq!(found, [(cpm_micros, used.to_owned())], "{target}");
    }
}

#[test]
fn a_campaign_pauses_on_the_day_that_its_exclusion_expires() {
    let matcher = matcher(&["NOT a:1", "NOT a:404", "a:404 OR NOT a:1"], &priced(&[("a:1", 100)]));
    let on = |day| {
        let mut found = Vec::new();
        matcher.matches(&[], day, &mut Scratch::default(), |one| found.push(one.campaign));
        (found, Vec::from_iter((0..3).filter(|at| matcher.why_paused(*at, day).is_some())))
    };
    assert_eq!(on(TODAY), (vec![0, 2], vec![1]));
    assert_eq!(on(TODAY.plus(1)), (vec![], vec![0, 1, 2]));
}

#[test]
fn only_campaigns_that_could_match_are_evaluated() {
    let offers = priced(&[("a:1", 0), ("a:2", 0), ("a:3", 0), ("a:4", 0)]);
    let targets = ["a:1 AND a:3", "a:1 AND (a:2 OR a:3)", "NOT a:4", "NOT a:2", "a:1 AND a:3 OR a:2 AND a:4", "a:4"];
    let matcher = matcher(&targets, &offers);
    let mut found = Vec::new();
    let terms = terms_of(&matcher, &offers, &["a:1", "a:2"]);
    matcher.set().index.candidates(&terms, &mut OpenGates::default(), &mut found);
    assert_eq!(found, [1, 3]);
}

#[test]
fn random_campaigns_match_and_cost_what_the_naive_evaluator_says() {
    let names: Vec<String> = (0..16).map(|n| format!("f{}:{n}", n % 3)).collect();
    let mut scratch = Scratch::default();
    let (mut matched, mut paused) = (0, 0);
    for seed in 0..40 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let expiries = [Day(101), Day(101), Day(rng.u16(100..103))];
        let mut offer = |n: u32| {
            let (segment, cpm_micros) = (Some(SegmentNo(n)), rng.u64(..4) * 250_000);
            let offer = Offer { segment, cpm_micros, feed_expires: expiries[n as usize % 3] };
            if rng.u8(..16) == 0 { Err(Unavailable::Inactive) } else { Ok(offer) }
        };
        let offers: Offers = (0..).zip(&names).map(|(n, name)| (name.clone(), offer(n))).collect();
        let served = |name: &str| offers[name].is_ok_and(|offer| TODAY < offer.feed_expires);
        let price = |name: &str| offers[name].unwrap().cpm_micros;
        let naives: Vec<_> = (0..rng.usize(..300)).map(|_| Naive::random(rng, &names, 3)).collect();
        let texts: Vec<_> = naives.iter().map(|naive| naive.text(rng)).collect();
        let matcher = matcher(&texts, &offers);
        let running: Vec<_> = naives.iter().map(|naive| naive.negated().into_iter().all(served)).collect();
        for (campaign, running) in running.iter().enumerate() {
            assert_eq!(matcher.why_paused(campaign, TODAY).is_none(), *running, "{}", texts[campaign]);
            paused += usize::from(!running);
        }
        for share in 0..8 {
            let held: Vec<_> = names.iter().map(|name| &**name).filter(|n| served(n) && rng.u8(..8) < share).collect();
            let has = |name: &str| held.contains(&name);
            let expected: Vec<_> = (naives.iter().enumerate())
                .filter(|(campaign, naive)| running[*campaign] && naive.holds(&has))
                .map(|(campaign, naive)| (campaign, naive.used(&has, &price)))
                .map(|(campaign, used)| (campaign, Naive::fee(&used, &price), used.len(), used))
                .collect();
            let describe = |one: Match| {
                let used: BTreeSet<_> = one.used.iter().map(|term| matcher.set().terms().name(*term)).collect();
                (one.campaign, one.cpm_micros, one.used.len(), used)
            };
            let (terms, mut indexed, mut in_turn) = (terms_of(&matcher, &offers, &held), Vec::new(), Vec::new());
            matcher.matches(&terms, TODAY, &mut scratch, |one| indexed.push(describe(one)));
            matcher.matches_in_turn(&terms, TODAY, &mut scratch, |one| in_turn.push(describe(one)));
            assert_eq!(indexed, expected, "seed {seed}");
            assert_eq!(in_turn, expected, "seed {seed}");
            matched += expected.len();
        }
    }
    assert!(matched > 5_000 && paused > 500, "{matched} matched, {paused} paused");
}

#[test]
fn one_faulty_campaign_refuses_the_set_by_name() {
    let refusal = |campaigns| CampaignSet::compile(campaigns, |feed| feed == "a").unwrap_err().to_string();
    let with_id = |id: &str| {
        [campaigns(&["a:1"]), vec![Campaign { id: id.into(), target: "a:2".into(), match_anonymous: false }]].concat()
    };
    assert!(refusal(campaigns(&["a:1", "a:1 AND"])).starts_with(r#"campaign "c1": at character 8, the end: expected"#));
    assert_eq!(refusal(campaigns(&["a:1", "NOT b:1"])), r#"campaign "c1": "b" is not a feed that the account sees"#);
    assert_eq!(refusal(with_id("c0")), r#"campaign "c0": the id is used more than once"#);
    for id in ["", "a\nb", &"x".repeat(257)] {
        assert!(refusal(with_id(id)).starts_with("campaign number 2: an id is text of 1 to 256 bytes"));
    }
    assert_eq!(refusal(campaigns(&vec![""; 100_001])), "there are 100001 campaigns, and an account may have 100000");
}

#[test]
fn the_file_is_read_as_editors_save_it() {
    let text = "\u{feff}[\r\n{\"id\": \"c0\", \"target\": \"é:1\"}]\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &text.as_bytes()[3..], &utf16] {
        assert_eq!(read_campaigns(bytes).unwrap(), campaigns(&["é:1"]));
    }
    let refusal = |text: &str| read_campaigns(text.as_bytes()).unwrap_err().to_string();
    assert!(refusal("[\n{\"id\": \"c0\"}]").starts_with("missing field `target` at line 2"));
    assert!(refusal(r#"[{"id": "c0", "target": "a:1", "exclude": "a:2"}]"#).starts_with("unknown field `exclude`"));
    assert!(refusal("").contains("expected JSON like"));
}
