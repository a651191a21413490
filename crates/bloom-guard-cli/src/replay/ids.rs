//! Ids that exist, and the making of ones that don't.

use std::{ops::RangeInclusive, sync::Arc};

use rand::{Rng, RngExt};
use uuid::Uuid;

#[derive(Clone)]
pub enum Ids {
    Range(RangeInclusive<i64>),
    /// Sorted, and not empty.
    List(Arc<[String]>),
}

/// What the real ids look like, which absent ones imitate.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    Integer { highest: i64 },
    Uuid,
    Text,
}

impl Ids {
    pub(super) fn pick(&self, rng: &mut impl Rng) -> String {
        match self {
            Self::Range(range) => rng.random_range(range.clone()).to_string(),
            Self::List(ids) => ids[rng.random_range(0..ids.len())].clone(),
        }
    }

    pub(super) fn contains(&self, id: &str) -> bool {
        match self {
            Self::Range(range) => id.parse().is_ok_and(|id| range.contains(&id)),
            Self::List(ids) => ids.binary_search_by(|listed| listed.as_str().cmp(id)).is_ok(),
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match self {
            Self::Range(range) => Shape::Integer { highest: *range.end() },
            Self::List(ids) => Shape::of(ids),
        }
    }
}

impl Shape {
    pub(super) fn of(ids: &[String]) -> Self {
        let highest =
            ids.iter().try_fold(i64::MIN, |highest, id| Some(highest.max(id.parse().ok()?)));
        match highest {
            Some(highest) => Self::Integer { highest },
            None if ids.iter().all(|id| Uuid::parse_str(id).is_ok()) => Self::Uuid,
            None => Self::Text,
        }
    }

    /// The `n`th id past the real ones. Different `n` give different ids.
    pub(super) fn absent(self, n: u64) -> String {
        match self {
            Self::Integer { highest } => {
                highest.wrapping_add_unsigned(n).wrapping_add(1).to_string()
            }
            Self::Uuid => Uuid::from_u64_pair(0xb100_0000_0000_4000, n).to_string(),
            Self::Text => format!("absent-{n:x}"),
        }
    }
}
