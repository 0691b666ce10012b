//! A fleet is upgraded from release 0.1.0 as the manual says: replicas first, and then the loader.

use super::rig::*;
use crate::harness::*;

#[test]
fn a_new_replica_follows_the_released_loader_and_goes_on_when_that_is_upgraded() {
    let Some(released) = on_path(&["segmentd-0.1.0"]) else { return };
    let mut fleet = Fleet { binary: Some(released), ..Fleet::in_s3() };
    let (loader, old_replica) = (fleet.loader("data"), fleet.replica("old"));
    erase(&loader, &uuid(0));
    drop(fleet.replica("upgraded"));

    fleet.binary = None;
    let replicas = [&fleet.replica("upgraded"), &fleet.replica("new")];
    under_lookups(&replicas, || {
        // The release keeps the first of these in a table, and the others in runs.
        loader.client().erase((1..40).map(|number| format!("gaid:{}", uuid(number))).collect()).unwrap();
        erase(&loader, &uuid(40));
        erase(&loader, BOB);
        assert_in_step(&loader, &replicas, ["1,2", ""]);
        fleet.deliver_full(NEXT_FULL, "3");
        loader.reload().assert(0, "APPLIED");
        assert_in_step(&loader, &[replicas[0], replicas[1], &old_replica], ["3", ""]);
        drop(loader);

        let loader = fleet.loader("data");
        assert!(!loader.log().contains("adopting"), "{}", loader.log());
        loader.client().withdraw(&triton(NEXT_FULL)).unwrap();
        erase(&loader, &uuid(41));
        assert_in_step(&loader, &replicas, ["1,2", ""]);
        for server in [&loader].into_iter().chain(replicas) {
            assert_eq!([0, 39, 40, 41, 42].map(|number| server.segments(&uuid(number))), ["", "", "", "", "1,2"]);
            // The last listener was erased as a cookie too.
            assert_eq!(status(server)["opt_outs"], 44);
        }
    });
    wait_error(&old_replica, "use a newer segmentd");
    assert_eq!(old_replica.segments(ANN), "3");
}

#[test]
fn a_new_replica_gets_the_opt_outs_of_a_loader_that_has_gone_back_to_the_release() {
    let Some(released) = on_path(&["segmentd-0.1.0"]) else { return };
    let mut fleet = Fleet { binary: Some(released.clone()), ..Fleet::in_folder() };
    drop(fleet.loader("data"));
    fleet.back_up("data", "backup");
    let pointer = std::fs::read(fleet.site.path("out/current")).unwrap();
    fleet.binary = None;
    erase(&fleet.loader("data"), ANN);
    let replica = fleet.replica("replica");

    fleet.site.write("out/current", pointer);
    fleet.binary = Some(released);
    erase(&fleet.loader("backup"), BOB);
    wait_erased(&replica, BOB);
    fleet.binary = None;
    assert_eq!([replica.segments(ANN), fleet.replica("fresh").segments(BOB)], ["", ""]);
}
