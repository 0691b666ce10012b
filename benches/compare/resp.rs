//! Valkey's protocol: the commands that read a listener, and what their answers must be.

use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use segmentd::generate::Workload;

use crate::plain_client::Connection;
use crate::plain_load::{Asked, Command, packed};

/// Appends a command.
pub fn encode(out: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    write!(out, "*{}\r\n", words.len()).expect("a vector takes every byte");
    for word in words {
        write!(out, "${}\r\n", word.as_ref().len()).expect("a vector takes every byte");
        out.extend_from_slice(word.as_ref());
        out.extend_from_slice(b"\r\n");
    }
}

/// Sends a command whose answer is one line, on a connection of its own.
pub async fn ask(address: SocketAddr, command: &str) -> Result<String> {
    let mut connection = Connection::open(address).await?;
    encode(&mut connection.unsent, &[command]);
    connection.send().await?;
    connection.line(|line| Ok(content(line)?.to_owned())).await
}

/// Asks about all of these listeners in one write, and checks the answers.
pub async fn read(connection: &mut Connection, workload: &Workload, command: Command, asked: &[Asked]) -> Result<()> {
    let keys: Vec<_> = asked.iter().map(|asked| workload.uuid(asked.listener)).collect();
    let (name, out) = (command.name().as_bytes(), &mut connection.unsent);
    match command {
        Command::Mget => encode(out, &[name].into_iter().chain(keys.iter().map(|key| &key[..])).collect::<Vec<_>>()),
        Command::Smismember => {
            for (asked, key) in asked.iter().zip(&keys) {
                let [a, b, c] = workload.questions(asked.listener).map(|(rank, _)| rank.to_string());
                encode(out, &[name, key, a.as_bytes(), b.as_bytes(), c.as_bytes()]);
            }
        }
        _ => keys.iter().for_each(|key| encode(out, &[name, key])),
    }
    connection.send().await?;
    if command == Command::Mget {
        ensure!(number(connection).await? == asked.len(), "MGET had the wrong number of answers");
    }
    for &asked in asked {
        ensure!(is_right(connection, workload, command, asked).await?, "Valkey has listener {} wrong", asked.listener);
    }
    Ok(())
}

async fn is_right(connection: &mut Connection, workload: &Workload, command: Command, asked: Asked) -> Result<bool> {
    let (Asked { listener, in_full }, length) = (asked, number(connection).await?);
    if matches!(command, Command::Get | Command::Mget) {
        return connection.string(length, |value| Ok(!in_full || value == packed(workload, listener))).await;
    }
    let mut numbers = Vec::new();
    for _ in 0..length {
        let first = number(connection).await?;
        numbers.push(match command {
            Command::Smembers => connection.string(first, |member| Ok(str::from_utf8(member)?.parse()?)).await?,
            _ => first as u32,
        });
    }
    Ok(match command {
        Command::Smembers if in_full => {
            let mut expected = workload.segments(listener);
            expected.sort_unstable();
            numbers == expected
        }
        Command::Smembers => !numbers.is_empty(),
        _ => numbers == workload.questions(listener).map(|(_, member)| u32::from(member)),
    })
}

/// Reads an integer, or the length of an array or a string. A missing key's -1 is an error.
pub async fn number(connection: &mut Connection) -> Result<usize> {
    connection.line(|line| Ok(content(line)?.parse()?)).await
}

/// A line without the byte that gives its type.
fn content(line: &[u8]) -> Result<&str> {
    match line {
        [] | [b'-', ..] => bail!("Valkey said {}", line.escape_ascii()),
        [_, content @ ..] => Ok(str::from_utf8(content)?),
    }
}
