//! What the name of a team's own file says: its format, and perhaps its segment.

use crate::formats::id_shape::is_uuid_or_hash;

const COMPRESSIONS: [&str; 5] = ["gz", "gzip", "zst", "zstd", "snappy"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// With the separator that its name suggests.
    Delimited(u8),
    JsonLines,
    Parquet,
    /// It may well hold listeners, but cannot be read. A day must not be applied without it.
    Foreign,
}

impl Format {
    pub fn of(name: &str) -> Option<Format> {
        let name = name.to_ascii_lowercase();
        Some(match name.split_once('.')?.1.rsplit('.').find(|ending| !COMPRESSIONS.contains(ending))? {
            "csv" => Format::Delimited(b','),
            "tsv" => Format::Delimited(b'\t'),
            "jsonl" | "ndjson" | "json" => Format::JsonLines,
            "parquet" => Format::Parquet,
            "xlsx" | "xls" | "ods" | "numbers" | "zip" | "bz2" | "xz" | "lz4" | "avro" | "orc" => Format::Foreign,
            _ => return None,
        })
    }
}

/// Whether a file's name, up to its first dot, is one that an export job makes up.
pub fn is_made_by_machine(stem: &str) -> bool {
    let stem = stem.to_ascii_lowercase();
    let words = Vec::from_iter(stem.split(['-', '_']));
    let is_number = |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
    let is_task = |word: &&str| is_number(word) || matches!(*word, "r" | "m");
    let is_numbered_part = words.windows(2).any(|pair| pair[0] == "part" && is_task(&pair[1]));
    let has_random_id =
        words.iter().any(|word| is_uuid_or_hash(word.as_bytes())) || stem.as_bytes().windows(36).any(is_uuid_or_hash);
    // Snowflake and DuckDB write data_0_0_0 and data_0, or another word before three numbers of which the first is 0.
    let is_counted = (matches!(words[0], "data" | "part") && words[1..].iter().all(is_number) && stem != "data")
        || matches!(&words[..], [.., "0", thread, file] if thread.len() == 1 && is_number(thread) && is_number(file));
    let is_padded = |word: &str, digits: usize| word.len() == digits && word.starts_with("00") && is_number(&word);
    // As in output-00000-of-00010, bucket-00001 and 000000_0.
    let is_shard = match words[..] {
        [.., "of" | "bucket", shard] => is_padded(shard, 5),
        [task, attempt] => is_padded(task, 6) && is_number(&attempt),
        _ => false,
    };
    // BigQuery starts a name with bq-results, or ends it with twelve digits.
    let last_twelve = stem.get(stem.len().saturating_sub(12)..).filter(|digits| digits.len() == 12);
    let is_bigquery = stem.starts_with("bq-results")
        || last_twelve.is_some_and(|digits| is_number(&digits) && digits.starts_with("000000"));
    is_numbered_part || has_random_id || is_counted || is_shard || is_bigquery
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_is_the_last_ending_that_is_no_compression() {
        let parquet = ["part-0.c000.snappy.parquet", "A.PARQUET", "df.parquet.gzip"];
        assert_eq!(parquet.map(Format::of), [Some(Format::Parquet); 3]);
        assert_eq!(Format::of("a.b.tsv.zst"), Some(Format::Delimited(b'\t')));
        assert_eq!(["csv", "a.csv.tmp", "a.txt", "a.gz"].map(Format::of), [None; 4]);
    }

    #[test]
    fn the_names_that_export_jobs_make_are_no_segments() {
        for stem in [
            "part-00000-5c1f",
            "part",
            "data_0_0_0",
            "vip_0_3_1",
            "data_7",
            "export000000000012",
            "0000_part_00",
            "run-17-part-r-00000",
            "000000_0",
            "output-00000-of-00010",
            "0e1fc21968cc672439480b55518b1784-0",
        ] {
            assert!(is_made_by_machine(stem), "{stem}");
        }
        for stem in ["subscribers", "111", "part-timers", "data-scientists", "income_0_25_50", "buyers_2027_01_02", "é"]
        {
            assert!(!is_made_by_machine(stem), "{stem}");
        }
    }
}
