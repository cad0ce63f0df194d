//! Turns the bytes of a user's file into text.

/// UTF-8, or the UTF-16 with a byte-order mark that PowerShell writes.
pub fn decode_text(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\n') { text.to_owned() } else { text.replace('\r', "\n") }
}
