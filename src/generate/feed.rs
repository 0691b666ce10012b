//! The feed that generated files are for.

use std::fmt;
use std::str::FromStr;

use crate::model::IdType;

/// A feed, as its partner's layout names it. It displays and parses as the feed's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Feed {
    Triton { provider: String, publisher: String },
    LiveRamp { advertiser: String },
    GroundTruth { partner: String },
    Own { name: String },
}

impl Feed {
    /// The reference workload's feed.
    pub fn triton() -> Feed {
        Feed::Triton { provider: "Acme".into(), publisher: "12345".into() }
    }

    pub fn liveramp() -> Feed {
        Feed::LiveRamp { advertiser: "shoes".into() }
    }

    pub fn groundtruth() -> Feed {
        Feed::GroundTruth { partner: "acme".into() }
    }

    pub fn own() -> Feed {
        Feed::Own { name: "customers".into() }
    }

    /// Refuses a type of id that the partner does not send.
    pub fn takes(&self, id_type: &IdType) -> Result<(), String> {
        match self {
            Feed::Triton { .. } if matches!(id_type, IdType::Maid | IdType::Other(_)) => {
                Err(format!("Triton's id types are cookie, gaid, idfa and ip, not {id_type}"))
            }
            Feed::GroundTruth { .. } if !id_type.is_mobile() => {
                Err(format!("GroundTruth's ids are mobile ones, such as gaid, not {id_type}"))
            }
            Feed::Own { .. } if matches!(id_type, IdType::Other(_)) => {
                Err(format!("a team's own files are made with cookie, gaid, idfa, maid or ip ids, not {id_type}"))
            }
            _ => Ok(()),
        }
    }

    /// The account that sees this feed with no settings.
    pub fn owner(&self) -> String {
        match self {
            Feed::Triton { publisher, .. } => publisher.clone(),
            _ => self.to_string(),
        }
    }
}

impl FromStr for Feed {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Feed, Self::Err> {
        let plain = |folder: &&str| {
            folder.starts_with(char::is_alphanumeric)
                && folder.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        };
        let folders: Vec<&str> = name.split('/').collect();
        match folders[..] {
            _ if !folders.iter().all(plain) => {
                Err("each part of a feed starts with a letter or digit, and has only those, -, _ and .")
            }
            ["triton", provider, publisher] => {
                Ok(Feed::Triton { provider: provider.into(), publisher: publisher.into() })
            }
            ["liveramp", advertiser] => Ok(Feed::LiveRamp { advertiser: advertiser.into() }),
            ["groundtruth", partner] => Ok(Feed::GroundTruth { partner: partner.into() }),
            ["own", name] => Ok(Feed::Own { name: name.into() }),
            _ => Err("a feed is triton/PROVIDER/PUBLISHER, liveramp/ADVERTISER, groundtruth/PARTNER or own/NAME"),
        }
    }
}

impl fmt::Display for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Feed::Triton { provider, publisher } => write!(f, "triton/{provider}/{publisher}"),
            Feed::LiveRamp { advertiser } => write!(f, "liveramp/{advertiser}"),
            Feed::GroundTruth { partner } => write!(f, "groundtruth/{partner}"),
            Feed::Own { name } => write!(f, "own/{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_back_and_cannot_leave_the_inbox() {
        for feed in [Feed::triton(), Feed::liveramp(), Feed::groundtruth(), Feed::own()] {
            assert_eq!(feed.to_string().parse(), Ok(feed));
        }
        for wrong in ["triton/Acme", "triton/../12345", "liveramp/", "liveramp/a:b", "other/x"] {
            assert!(wrong.parse::<Feed>().is_err(), "{wrong}");
        }
    }
}
