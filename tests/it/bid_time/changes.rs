//! Putting and deleting campaigns gives what setting the whole list would, and costs little.

use fastrand::Rng;
use segmentd::grpc::proto::*;

use super::*;
use crate::asking::{assert_fails, gaid};

fn campaign(number: usize, random: &mut Rng) -> Campaign {
    let target = format!("{}{FEED}:{}", random.choice(["", "NOT "]).unwrap(), random.u8(1..3));
    Campaign { id: format!("c{number}"), target, match_anonymous: random.bool() }
}

fn put(server: &Server, campaigns: &[Campaign]) -> anyhow::Result<PutCampaignsResponse> {
    let (client, request) = (
        server.client(),
        PutCampaignsRequest { account: ACCOUNT.into(), campaigns: campaigns.into(), ..Default::default() },
    );
    client.wait(client.admin().put_campaigns(client.request(request)))
}

#[track_caller]
fn assert_serves(server: &Server, model: &[Campaign]) {
    let client = server.client();
    let listed = client.wait(client.admin().list_campaigns(ListCampaignsRequest { account: ACCOUNT.into() })).unwrap();
    let plain = |one: CampaignState| Campaign { id: one.id, target: one.target, match_anonymous: one.match_anonymous };
    assert_eq!(Vec::from_iter(listed.campaigns.into_iter().map(plain)), model);
    for (ids, segment) in [(vec![gaid(ANN)], ":1"), (vec![gaid(BOB)], ":2"), (vec![], "none")] {
        let holds = |one: &&Campaign| {
            one.target.ends_with(segment) != one.target.starts_with("NOT") && (one.match_anonymous || !ids.is_empty())
        };
        let request = MatchRequest { account: ACCOUNT.into(), ids: ids.clone(), ..Default::default() };
        let found = client.wait(client.lookups().r#match(request)).unwrap().campaigns;
        assert!(found.iter().map(|one| &one.campaign_id).eq(model.iter().filter(holds).map(|one| &one.id)), "{ids:?}");
    }
}

#[test]
fn any_puts_and_deletes_give_the_list_that_a_model_has_through_folds_and_kills() {
    let (site, mut random, mut model) = (ann_and_bob().in_memory(), Rng::with_seed(1), Vec::<Campaign>::new());
    let mut server = site.serve();
    for step in 0..300 {
        let mut numbers = random.choose_multiple(0..60, if step % 100 == 1 { 50 } else { 1 + step % 3 });
        random.shuffle(&mut numbers);
        if step % 100 == 99 || random.u8(..3) == 0 {
            let ids = Vec::from_iter(
                if step % 100 == 99 { (0..60).collect() } else { numbers }.iter().map(|n| format!("c{n}")),
            );
            let (client, before) = (server.client(), model.len());
            model.retain(|one| !ids.contains(&one.id));
            let request = DeleteCampaignsRequest { account: ACCOUNT.into(), ids: ids.clone(), ..Default::default() };
            let answer = client.wait(client.admin().delete_campaigns(request)).unwrap();
            let deleted = before - model.len();
            assert_eq!(
                [answer.count as usize, answer.deleted as usize, answer.unknown_ids.len()],
                [model.len(), deleted, ids.len() - deleted]
            );
        } else {
            let campaigns = Vec::from_iter(numbers.into_iter().map(|number| campaign(number, &mut random)));
            for new in &campaigns {
                match model.iter_mut().find(|old| old.id == new.id) {
                    Some(old) => *old = new.clone(),
                    None => model.push(new.clone()),
                }
            }
            assert_eq!(put(&server, &campaigns).unwrap().count as usize, model.len());
        }
        if step % 40 == 7 {
            drop(server);
            server = site.serve();
        }
        assert_serves(&server, &model);
    }
}

#[test]
fn a_put_writes_little_of_a_long_list_and_a_faulty_one_changes_nothing() {
    let (site, mut random) = (ann_and_bob(), Rng::with_seed(1));
    let (server, mut model) = (site.serve(), Vec::from_iter((0..5_000).map(|number| campaign(number, &mut random))));
    put(&server, &model).unwrap();
    let before = write_once_files(&site.data());
    model[7].target = format!("NOT {FEED}:2");
    put(&server, &model[7..8]).unwrap();
    let new = write_once_files(&site.data()).into_iter().filter(|file| !before.contains(file));
    assert!((1..500).contains(&new.map(|file| file.metadata().unwrap().len()).sum::<u64>()));

    let with_target =
        |target: &str| [campaign(1, &mut random.clone()), Campaign { target: target.into(), ..model[2].clone() }];
    assert_fails(put(&server, &with_target("a:1 AND")), "INVALID_ARGUMENT: campaign \"c2\"");
    assert_fails(put(&server, &with_target("triton/Acme/9:1")), "is not a feed");
    assert_fails(put(&server, &[model[1].clone(), model[1].clone()]), "\"c1\"");
    assert_serves(&server, &model);

    let command = |args: &[&str]| server.run(&[&["campaigns"], args, &["--account", ACCOUNT]].concat());
    let file = site.write("new.json", json!([{"id": "new", "target": format!("NOT {FEED}:404")}]).to_string());
    command(&["put", file.to_str().unwrap()]).assert(0, "Put 1 campaign, 1 paused. The account has 5001.");
    command(&["delete", "new", "mistyped"]).assert(1, "Deleted 1 campaign").assert(1, "no campaign mistyped");
    assert_serves(&server, &model);
    let version = || command(&["delete", "--json", "mistyped"]).json()["version"].clone();
    assert_eq!(version(), version());
    command(&["set", file.to_str().unwrap()]).assert(0, "has 1 campaign,");
}
