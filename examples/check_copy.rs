//! Asks whether a TMA copy is legal on an H100, and for the nearest one that is.

use tilesim::config::Check;
use tilesim::config::async_copy::AsyncCopy;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let h100 = "h100".parse()?;
    let mut copy = AsyncCopy::new(&[128, 128], "float32".parse()?, &[64, 64]);
    copy.swizzle = Some(128);

    let refusal = copy.check(h100).err().ok_or("rows of 256 bytes should be refused")?;
    let nearest = copy.suggestion(h100).ok_or("a narrower slice should be legal")?;
    println!("{refusal}\nThis would do: {:?}", nearest.slice_shape);
    Ok(())
}
