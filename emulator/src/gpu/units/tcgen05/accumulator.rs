//! The cells of D that a `tcgen05.mma` updates, and the values that it starts from.

use tilesim_isa::gpu::tcgen05::Band;
use tilesim_isa::mma::Accumulator;
use tilesim_isa::number::Float;

use crate::gpu::events::Observer;
use crate::gpu::machine::TensorMma;
use crate::gpu::memory::TMEM_STRIDE;
use crate::gpu::units::Port;
use crate::{AccessKind, Fault};

/// Lets `multiply` add to a band's cells, whose rows are `TMEM_STRIDE` apart.
pub fn update<O: Observer>(
    mma: &TensorMma,
    port: &mut Port<O>,
    block: usize,
    band: &Band,
    multiply: impl FnOnce(&mut [u32], &mut O),
) -> Result<(), Fault> {
    let (lanes, width) = (mma.lanes_of(band), mma.columns as usize);
    if mma.disabled_lanes == [0; 2] {
        let (cells, observer) =
            port.tmem(mma.access, AccessKind::Write, block, lanes, mma.columns_of(band))?;
        let mut rows = cells.chunks_mut(TMEM_STRIDE).take(band.rows as usize);
        rows.try_for_each(|row| prepare(mma, &mut row[..width]))?;
        multiply(cells, observer);
        return Ok(());
    }
    // A disabled lane is not accessed at all, so that others may use it meanwhile.
    let mut copy = vec![0; band.rows as usize * TMEM_STRIDE];
    let exchange = |port: &mut Port<O>, copy: &mut [u32], loads: bool| {
        let rows = lanes.clone().zip(copy.chunks_mut(TMEM_STRIDE));
        for (lane, row) in rows.filter(|row| mma.is_enabled(block, row.0)) {
            let (cells, _) = port.tmem(
                mma.access,
                AccessKind::Write,
                block,
                lane..lane + 1,
                mma.columns_of(band),
            )?;
            if loads {
                row[..width].copy_from_slice(&cells[..width]);
                prepare(mma, &mut row[..width])?;
            } else {
                cells[..width].copy_from_slice(&row[..width]);
            }
        }
        Ok(())
    };
    exchange(port, &mut copy, true)?;
    multiply(&mut copy, port.observer);
    exchange(port, &mut copy, false)
}

/// Applies `enable-input-d` and `scale-input-d`.
fn prepare(mma: &TensorMma, row: &mut [u32]) -> Result<(), Fault> {
    if !mma.accumulates {
        row.fill(0);
    } else if mma.input_shift != 0 {
        let format =
            if mma.shape.arithmetic.d == Accumulator::F16 { Float::F16 } else { Float::F32 };
        let least_normal = format.decode(1 << format.fields().1);
        for cell in row {
            let bits = u64::from(*cell) & (2 * format.sign_bit() - 1);
            let value = format.decode(bits) / f64::from(1u32 << mma.input_shift);
            // No source says whether the chip rounds such a value before it adds.
            if value != 0.0 && value.abs() < least_normal {
                return Err(Fault::unsupported("a `scale-input-d` that makes D subnormal"));
            }
            *cell = format.encode(value) as u32;
        }
    }
    Ok(())
}
