//! Folders and S3 behind one interface: listing, reading through faults, uploading, and conditional writes.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use http::Method;
use segmentd::bucket::{Bucket, Object};
use tempfile::TempDir;

use crate::s3_server::{Fault, S3Server, Seen, client_for};

/// A range, and a part of an upload.
const RANGE: usize = 8 << 20;
const REPLACED: &str = "it was replaced or removed while it was read";

#[test]
fn a_location_is_a_folder_or_an_s3_prefix() {
    for (given, shown) in
        [("in/box/", "in/box"), ("s3://b", "s3://b"), ("S3://b/", "s3://b"), ("s3://b/x/", "s3://b/x")]
    {
        assert_eq!(Bucket::open(given).unwrap().to_string(), shown);
    }
    for wrong in ["", "s3://", "s3:///prefix", "s3://host:9000/b", "gs://bucket"] {
        let error = Bucket::open(wrong).unwrap_err().to_string();
        assert!(error.contains("s3://BUCKET/PREFIX"), "{error}");
    }
}

#[test]
fn a_folder_lists_its_regular_files_and_says_what_it_could_not_read() {
    let root = TempDir::with_prefix(".inbox").unwrap();
    let at = |path: &str| root.path().join(path);
    for folder in ["a/b", ".snapshot"] {
        fs::create_dir_all(at(folder)).unwrap();
    }
    for file in ["a/b/one", ".hidden", ".snapshot/old"] {
        fs::write(at(file), "1").unwrap();
    }
    fs::write(root.path().join(OsStr::from_bytes(b"caf\xe9")), "1").unwrap();
    symlink(at("a/b"), at("linked")).unwrap();
    symlink(at("a"), at("a/loop")).unwrap();
    symlink(at("unmounted"), at("dangling")).unwrap();
    assert!(Command::new("mkfifo").arg(at("fifo")).status().unwrap().success());

    let bucket = folder(&root);
    assert_eq!(paths(&bucket), [".hidden", "a/b/one", "caf\u{fffd}", "linked/one"]);
    let mut unreadable = bucket.list().unwrap().unreadable;
    unreadable.sort();
    assert_eq!(unreadable.len(), 2, "{unreadable:?}");
    assert!(unreadable[0].ends_with("a/loop: it links to a folder that holds it"), "{unreadable:?}");
    assert!(unreadable[1].contains("dangling: No such file"), "{unreadable:?}");

    let listed = find(&bucket, ".hidden");
    fs::rename(at("fifo"), at(".hidden")).unwrap();
    assert_eq!(read(&bucket, &listed).unwrap_err().to_string(), "it is not a regular file");

    for (path, cause) in [("missing", "No such file"), ("a/b/one", "Not a directory")] {
        let error = Bucket::open(at(path).to_str().unwrap()).unwrap().list().unwrap_err().to_string();
        assert!(error.contains(&format!("{path}: {cause}")), "{error}");
    }
}

#[test]
fn a_file_that_changes_while_it_is_read_is_an_error() {
    let root = TempDir::new().unwrap();
    let (bucket, path) = (folder(&root), root.path().join("file"));
    let mut file = File::create(&path).unwrap();
    file.write_all(b"before").unwrap();
    let long_ago = UNIX_EPOCH + Duration::from_secs(1000);
    file.set_modified(long_ago).unwrap();
    let listed = find(&bucket, "file");
    assert!(listed.changed > long_ago);
    assert_eq!(read(&bucket, &listed).unwrap(), b"before");

    let mut reader = bucket.read(&listed).unwrap();
    reader.read_exact(&mut [0; 3]).unwrap();
    fs::write(&path, "after!").unwrap();
    assert_eq!(reader.read_exact(&mut [0; 3]).unwrap_err().to_string(), REPLACED);
    assert_eq!(read(&bucket, &listed).unwrap_err().to_string(), REPLACED);
}

#[test]
fn s3_lists_every_page_of_its_prefix_and_downloads_nothing() {
    let server = S3Server::start();
    let mut expected: Vec<String> = (0..1005).map(|number| format!("day/{number:04}")).collect();
    expected.push("é +&<%20.gz".into());
    for path in &expected {
        server.put(&format!("a/b/{path}"), path);
    }
    for other in ["a/bc/sibling", "a/b/.snapshot/old", "top"] {
        server.put(other, "no");
    }
    let bucket = server.bucket("a/b");
    let objects = bucket.list().unwrap().objects;
    assert!(objects.iter().map(|object| &object.path).eq(&expected));
    let requests = server.take_requests();
    assert_eq!((requests.len(), requests.iter().any(Seen::is_download)), (2, false));
    assert_eq!(read(&bucket, &objects[1005]).unwrap(), "é +&<%20.gz".as_bytes());
}

#[test]
fn a_cut_body_is_resumed_where_it_broke() {
    let server = S3Server::start();
    let content = noise(RANGE + 1000);
    server.put("large", &content);
    let bucket = server.bucket("");
    let object = find(&bucket, "large");
    server.fail_when(Fault::CutBody, 2, |seen| seen.range.as_ref().is_some_and(|range| range.ends_with("-8389607")));
    assert!(read(&bucket, &object).unwrap() == content);
    let mut ranges: Vec<String> = server.take_requests().into_iter().filter_map(|seen| seen.range).collect();
    ranges.sort();
    assert_eq!(ranges, ["bytes=0-8388607", "bytes=8388608-8389607", "bytes=8389108-8389607", "bytes=8389358-8389607"]);
}

#[test]
fn a_stalled_body_is_resumed() {
    let (server, bucket, object) = one_object();
    server.fail_when(Fault::StallBody, 1, Seen::is_download);
    assert_eq!(read(&bucket, &object).unwrap(), noise(1000));
    assert_eq!(server.take_requests().pop().unwrap().range.unwrap(), "bytes=500-999");
}

#[test]
fn a_body_that_keeps_breaking_is_given_up_and_never_looks_complete() {
    let (server, bucket, object) = one_object();
    server.fail(Fault::CutBody);
    let mut reader = bucket.read(&object).unwrap();
    for _ in 0..2 {
        let error = reader.read(&mut [0; 10]).unwrap_err().to_string();
        assert!(error.starts_with("the download broke off 5 times"), "{error}");
        server.mend();
    }
}

#[test]
fn an_object_replaced_while_it_is_read_is_an_error() {
    let (server, bucket, object) = one_object();
    server.take_requests();
    // The stall holds the reader between two requests while the object is replaced.
    server.fail_when(Fault::StallBody, 1, Seen::is_download);
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| read(&bucket, &object));
        while server.take_requests().is_empty() && !reading.is_finished() {
            std::thread::sleep(Duration::from_millis(5));
        }
        server.put("in/file", [7; 1000]);
        assert_eq!(reading.join().unwrap().unwrap_err().to_string(), REPLACED);
    });
    server.fail(Fault::IgnoreHeader("if-match"));
    assert_eq!(read(&bucket, &object).unwrap_err().to_string(), REPLACED);
    assert_eq!(read(&bucket, &find(&bucket, "file")).unwrap(), [7; 1000]);
    bucket.delete("file").unwrap();
    assert_eq!(read(&bucket, &object).unwrap_err().to_string(), REPLACED);
}

#[test]
fn a_server_that_ignores_ranges_is_found_out() {
    let server = S3Server::start();
    server.put("large", noise(RANGE + 1));
    let bucket = server.bucket("");
    server.fail(Fault::IgnoreHeader("range"));
    let error = read(&bucket, &find(&bucket, "large")).unwrap_err().to_string();
    assert_eq!(error, "the server did not send the range of bytes that was asked for");
}

#[test]
fn an_outage_or_refused_credentials_are_named_and_pass() {
    let (server, bucket, object) = one_object();
    for (fault, cause) in [
        (Fault::Outage, "S3 is unavailable (HTTP 503, ServiceUnavailable)"),
        (Fault::RefuseCredentials, "S3 refused the credentials (HTTP 403, InvalidAccessKeyId)"),
    ] {
        server.fail(fault);
        assert_eq!(bucket.list().unwrap_err().to_string(), format!("s3://partners/in: {cause}"));
        assert_eq!(bucket.pointer("file").unwrap_err().to_string(), format!("s3://partners/in/file: {cause}"));
        assert_eq!(read(&bucket, &object).unwrap_err().to_string(), cause);
        server.mend();
        assert_eq!(bucket.list().unwrap().objects[0].stamp, object.stamp);
    }
    server.fail_when(Fault::Outage, 2, |_| true);
    assert_eq!(read(&bucket, &object).unwrap(), noise(1000));
}

#[tokio::test]
async fn a_missing_bucket_or_server_is_named_even_inside_a_runtime() {
    let server = S3Server::start();
    let error = Bucket::with_client("s3://other/in", &server.client()).unwrap().list().unwrap_err().to_string();
    assert!(error.starts_with("s3://other/in: there is no such bucket"), "{error}");

    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let client = client_for(not_listening.local_addr().unwrap());
    let error = Bucket::with_client("s3://partners", &client).unwrap().list().unwrap_err().to_string();
    assert!(error.starts_with("s3://partners: S3 is unreachable: Connection refused"), "{error}");
}

#[test]
fn what_is_uploaded_is_read_back_until_it_is_deleted() {
    on_both_kinds(|bucket| {
        for size in [0, 1000, RANGE + 1000] {
            let content = noise(size);
            bucket.upload("files/one", &file_of(&content)).unwrap();
            assert!(read(bucket, &find(bucket, "files/one")).unwrap() == content, "{size} bytes in {bucket}");
        }
        assert_eq!(paths(bucket), ["files/one"]);
        for _ in 0..2 {
            bucket.delete("files/one").unwrap();
            assert_eq!(bucket.find("files/one").unwrap(), None);
        }
        for outside in ["../one", "/one", ""] {
            assert!(bucket.delete(outside).unwrap_err().to_string().ends_with("not a path inside the bucket"));
        }
    });
}

#[test]
fn a_failed_upload_leaves_no_object_and_no_parts() {
    let server = S3Server::start();
    let bucket = server.bucket("out");
    server.fail_when(Fault::RefuseCredentials, usize::MAX, |seen| seen.method == Method::PUT);
    bucket.upload("large", &file_of(&noise(RANGE + 1))).unwrap_err();
    assert!(server.take_requests().iter().any(|seen| seen.method == Method::DELETE));
    assert_eq!(bucket.find("large").unwrap(), None);
}

#[test]
fn a_pointer_is_written_only_by_one_who_has_seen_it() {
    on_both_kinds(|bucket| {
        assert_eq!(bucket.pointer("current").unwrap(), None);
        let first = bucket.swap("current", None, b"1").unwrap().unwrap();
        assert_eq!(bucket.swap("current", None, b"rival").unwrap(), None);
        let second = bucket.swap("current", Some(&first), b"2").unwrap().unwrap();
        assert_eq!(bucket.swap("current", Some(&first), b"rival").unwrap(), None);
        assert_eq!(bucket.swap("current", Some(&first), b"2").unwrap().as_ref(), Some(&second));
        assert_eq!(bucket.pointer("current").unwrap().as_ref(), Some(&second));
        assert_eq!(paths(bucket), ["current"]);

        let second = &second;
        let winners: Vec<_> = std::thread::scope(|scope| {
            let race = |rival| scope.spawn(move || bucket.swap("current", Some(second), &[rival]).unwrap());
            [3, 4, 5, 6].map(race).into_iter().filter_map(|rival| rival.join().unwrap()).collect()
        });
        assert_eq!(winners, [bucket.pointer("current").unwrap().unwrap()]);

        bucket.delete("current").unwrap();
        assert_eq!(bucket.swap("current", Some(&winners[0]), b"7").unwrap(), None);
    });
}

#[test]
fn a_lost_answer_or_a_conflict_is_not_taken_for_a_rival() {
    let server = S3Server::start();
    let bucket = server.bucket("out");
    let mut pointer = None;
    for (fault, bytes) in [(Fault::LoseAnswer, b"1"), (Fault::LoseAnswer, b"2"), (Fault::Conflict, b"3")] {
        server.fail_when(fault, 1, |_| true);
        pointer = bucket.swap("current", pointer.as_ref(), bytes).unwrap();
        assert_eq!(pointer.as_ref().unwrap().bytes, bytes);
        assert_eq!(bucket.pointer("current").unwrap(), pointer);
    }
}

fn on_both_kinds(story: impl Fn(&Bucket)) {
    let root = TempDir::new().unwrap();
    story(&Bucket::open(root.path().join("new").to_str().unwrap()).unwrap());
    let server = S3Server::start();
    story(&server.bucket("new"));
}

fn one_object() -> (S3Server, Bucket, Object) {
    let server = S3Server::start();
    server.put("in/file", noise(1000));
    let bucket = server.bucket("in");
    let object = bucket.list().unwrap().objects.remove(0);
    (server, bucket, object)
}

fn folder(root: &TempDir) -> Bucket {
    Bucket::open(root.path().to_str().unwrap()).unwrap()
}

fn paths(bucket: &Bucket) -> Vec<String> {
    bucket.list().unwrap().objects.into_iter().map(|object| object.path).collect()
}

fn find(bucket: &Bucket, path: &str) -> Object {
    bucket.find(path).unwrap().unwrap()
}

fn read(bucket: &Bucket, object: &Object) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bucket.read(object)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn file_of(content: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    file
}
