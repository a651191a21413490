//! Turns a query for one key into one for many.

/// The name of the last column, which says whose row it is. It counts from 1.
const PLACE: &str = "bloom_guard_place";

/// A query in which `$1`, `$2` and so on are arrays, and which runs `query` for each key in them.
/// `None` if it has quoting that is not read here, so that a parameter could be mistaken.
pub(super) fn for_many(query: &str, parts: usize) -> Option<String> {
    let list = |prefix: &str| (1..=parts).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>();
    let arrays = list("$").join(", ");
    let columns = list(PART).join(", ");
    Some(format!(
        "SELECT found.*, {PLACE}
           FROM unnest({arrays}) WITH ORDINALITY bloom_guard_keys ({columns}, {PLACE}),
                LATERAL (SELECT * FROM ({}\n) one LIMIT 1) found",
        with_columns(query)?,
    ))
}

const PART: &str = "bloom_guard_part_";

fn with_columns(query: &str) -> Option<String> {
    let mut rewritten = String::new();
    let mut rest = query;
    while let Some(first) = rest.chars().next() {
        let through = |end: &str, from: usize| Some(rest[from..].find(end)? + from + end.len());
        let is_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$' || !c.is_ascii();
        let length = match first {
            '\'' => through("'", 1).filter(|&end| !rest[..end].contains('\\'))?,
            '"' => through("\"", 1)?,
            '-' if rest.starts_with("--") => rest.find(['\n', '\r']).unwrap_or(rest.len()),
            '/' if rest.starts_with("/*") => {
                through("*/", 2).filter(|&end| !rest[2..end].contains("/*"))?
            }
            _ if is_word(first) => rest.find(|c| !is_word(c)).unwrap_or(rest.len()),
            _ => 1,
        };
        let token;
        (token, rest) = rest.split_at(length);
        match token.strip_prefix('$') {
            Some(number) => rewritten += &format!("({PART}{})", number.parse::<u8>().ok()?),
            None => rewritten += token,
        }
    }
    Some(rewritten)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parameters_are_replaced() {
        let text = "SELECT '$1', 'it''s $1', \"$1\", a$1, é$1 /* $1 */ -- it's $1\n";
        let rewritten = with_columns(&format!("{text}WHERE a=$1::citext AND b = lower($2)"));
        let expected = format!("{text}WHERE a=({PART}1)::citext AND b = lower(({PART}2))");
        assert_eq!(rewritten, Some(expected));
    }

    #[test]
    fn other_quoting_is_left_alone() {
        for query in [r"E'\' $1'", "$$ $1 $$", "$a$ $1 $a$", "/* /* */ $1 */", "'$1"] {
            assert_eq!(with_columns(query), None, "{query}");
        }
    }
}
