//! TMA's tensor copies as steps of a [`Script`].

use tilesim_isa::Site;
use tilesim_isa::gpu::tma::{Completion, Mode, Reduction, TensorMap, Tile, TmaOp};
use tilesim_isa::gpu::{Address, Op, Reg};

use super::Script;
use tilesim_emulator::{Actor, Fault, Kind, Stop};

impl Script {
    /// Passes `map` to the program. A map that the driver would refuse is a finding.
    pub fn tile(&mut self, map: &TensorMap, coordinates: Box<[Reg]>) -> Result<Tile, Stop> {
        let encoded =
            map.encode(self.chip().features).map_err(|error| illegal_launch(error.to_string()))?;
        Ok(Tile { tensor_map: self.parameter(&encoded), coordinates, mode: Mode::Tiled })
    }

    /// Each block loads its tile, and waits until exactly `bytes` have reached it.
    pub fn load_tile(&mut self, dst: Address, src: Tile, multicast: Option<Reg>, bytes: u32) {
        let completion = Completion { mbarrier: self.mbarrier(), multicast, paired: false };
        let load = TmaOp::TensorLoad { dst, src, completion };
        self.in_first_thread(|script| script.emit(Op::Tma(Box::new(load))));
        // After the copy, so that no count but the right one completes the phase.
        self.expect_bytes(bytes);
        self.wait();
    }

    pub fn store_tile(&mut self, dst: Tile, src: Address, reduction: Option<Reduction>) {
        let wait = TmaOp::WaitGroup { newest_pending: 0, reads_only: false };
        self.in_first_thread(|script| {
            for op in [TmaOp::TensorStore { dst, src, reduction }, TmaOp::CommitGroup, wait] {
                script.emit(Op::Tma(Box::new(op)));
            }
        });
    }
}

pub(super) fn illegal_launch(message: String) -> Stop {
    Fault::new(Kind::IllegalInstruction, message).at(&Site::default(), Actor::Launch)
}
