//! Reads a command: an array of bulk strings, whose sizes are checked before its bytes come, or a line
//! of words as a health check sends it.

const MAX_BYTES: usize = 512 << 10;
const MAX_INLINE_BYTES: usize = 64 << 10;
/// A command's name, a filter's, and 10,000 items.
const MAX_WORDS: usize = 10_002;
/// A sign, digits and a line's end.
const MAX_HEADER_BYTES: usize = 24;

#[derive(Debug, PartialEq)]
pub(super) enum FrameError {
    /// More input may complete it.
    Partial,
    Malformed(&'static str),
}

/// Puts the first command's words in `words`, and returns its length.
pub(super) fn read<'a>(input: &'a [u8], words: &mut Vec<&'a [u8]>) -> Result<usize, FrameError> {
    words.clear();
    if input.first().is_some_and(|sign| *sign != b'*') {
        return read_inline(input, words);
    }
    let (count, mut at) = header(input, b'*')?;
    if count > MAX_WORDS {
        return Err(FrameError::Malformed("a command has at most 10000 items"));
    }
    for _ in 0..count {
        let (length, header_length) = header(&input[at..], b'$')?;
        let start = at + header_length;
        at = start.saturating_add(length).saturating_add(2);
        if at > MAX_BYTES {
            return Err(FrameError::Malformed("a command has at most 512 KiB"));
        }
        let word = input.get(start..at).ok_or(FrameError::Partial)?.strip_suffix(b"\r\n");
        words.push(word.ok_or(FrameError::Malformed("a string is longer than it says"))?);
    }
    Ok(at)
}

fn read_inline<'a>(input: &'a [u8], words: &mut Vec<&'a [u8]>) -> Result<usize, FrameError> {
    let Some(end) = input.iter().take(MAX_INLINE_BYTES).position(|byte| *byte == b'\n') else {
        let too_long = FrameError::Malformed("an inline command has at most 64 KiB");
        return Err(if input.len() < MAX_INLINE_BYTES { FrameError::Partial } else { too_long });
    };
    let line = &input[..end];
    words.extend(line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()));
    // A web page can make a browser send a request here, with commands in its body.
    if words.last().is_some_and(|word| word.starts_with(b"HTTP/")) {
        Err(FrameError::Malformed("this is not HTTP"))
    } else if line.contains(&b'"') || line.contains(&b'\'') {
        Err(FrameError::Malformed("an inline command takes no quotes"))
    } else {
        Ok(end + 1)
    }
}

/// The number after `sign`, and the length of its line.
fn header(input: &[u8], sign: u8) -> Result<(usize, usize), FrameError> {
    const MALFORMED: FrameError =
        FrameError::Malformed("a command must be an array of bulk strings");
    if *input.first().ok_or(FrameError::Partial)? != sign {
        return Err(MALFORMED);
    }
    let mut number = 0_usize;
    for at in 1..MAX_HEADER_BYTES {
        match input[at..] {
            [digit @ b'0'..=b'9', ..] => {
                number = number.saturating_mul(10).saturating_add(usize::from(digit - b'0'));
            }
            [b'\r', b'\n', ..] if at > 1 => return Ok((number, at + 2)),
            [] | [b'\r'] => return Err(FrameError::Partial),
            _ => break,
        }
    }
    Err(MALFORMED)
}
