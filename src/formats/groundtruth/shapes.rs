//! The outlines of places, and the index that finds those around a point. `x` is longitude and `y` latitude.

use std::ops::ControlFlow;

use geo::kernels::{Kernel, Orientation, RobustKernel};
use geo::{BoundingRect, Coord, CoordsIter, Distance, Haversine, Intersects, Line, LinesIter, Polygon, Rect};
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};

/// With more corners than this, a polygon's edges are indexed, so that a county costs little more than a shop.
const MAX_SCANNED_CORNERS: usize = 48;
/// A cell of the grid is about 110 m high.
const CELLS_A_DEGREE: f64 = 1024.0;
/// A shape that touches more cells than this is not marked on the grid.
const MAX_CELLS_A_SHAPE: u64 = 256;
const BITS_A_CELL: u64 = 16;
const MAX_GRID_BITS: u64 = 1 << 27;

/// Gathers shapes for an [`Index`]. A place may have several.
#[derive(Default)]
pub struct Shapes {
    shapes: Vec<(Shape, u32)>,
    boxes: Vec<(Rect, u32)>,
}

/// Finds the places around a point. Most pings are at no place, and one bit of the grid says so more cheaply than a
/// walk down a tree.
pub struct Index {
    /// Each with its place.
    shapes: Vec<(Shape, u32)>,
    grid: Grid,
    on_grid: RTree<ShapeBox>,
    too_wide_for_grid: RTree<ShapeBox>,
}

enum Shape {
    Circle {
        centre: Coord,
        radius_m: f64,
    },
    Polygon(Polygon),
    /// The edges of a polygon and its holes.
    Intricate(Box<RTree<Line>>),
}

/// A shape's box and number. Rounding to `f32` keeps order, so a point in a box is still in it once both are rounded.
type ShapeBox = GeomWithData<Rectangle<[f32; 2]>, u32>;

/// A bit for each cell that a shape's box touches. Cells share bits by hash, so only a clear bit is certain.
struct Grid {
    words: Vec<u64>,
    shift: u32,
}

impl Shapes {
    pub fn add_circle(&mut self, place: u32, centre: Coord, radius_m: f64) {
        // The margin keeps rounding from cutting the rim off.
        let angle = radius_m / Haversine.radius() * 1.000_001;
        let (south, north) = (centre.y - angle.to_degrees(), centre.y + angle.to_degrees());
        let covers_pole = south <= -90.0 || north >= 90.0;
        let reach = if covers_pole { 360.0 } else { (angle.sin() / centre.y.to_radians().cos()).asin().to_degrees() };
        // A circle over the antimeridian has a box on each side.
        let boxes = [-360.0, 0.0, 360.0].into_iter().filter_map(|turn| {
            let (west, east) = ((centre.x + turn - reach).max(-180.0), (centre.x + turn + reach).min(180.0));
            (west <= east).then(|| Rect::new((west, south.max(-90.0)), (east, north.min(90.0))))
        });
        self.add(place, Shape::Circle { centre, radius_m }, boxes);
    }

    pub fn add_polygon(&mut self, place: u32, polygon: Polygon) {
        let bounds = polygon.bounding_rect();
        let shape = if polygon.coords_count() > MAX_SCANNED_CORNERS {
            Shape::Intricate(Box::new(RTree::bulk_load(polygon.lines_iter().collect())))
        } else {
            Shape::Polygon(polygon)
        };
        self.add(place, shape, bounds);
    }

    pub fn index(self) -> Index {
        let (small, wide): (Vec<_>, Vec<_>) =
            self.boxes.into_iter().partition(|(bounds, _)| cells_touched(bounds) <= MAX_CELLS_A_SHAPE);
        let mut grid = Grid::new(small.iter().map(|(bounds, _)| cells_touched(bounds)).sum());
        small.iter().for_each(|(bounds, _)| grid.mark(bounds));
        Index { shapes: self.shapes, grid, on_grid: tree(small), too_wide_for_grid: tree(wide) }
    }

    fn add(&mut self, place: u32, shape: Shape, boxes: impl IntoIterator<Item = Rect>) {
        self.boxes.extend(boxes.into_iter().map(|bounds| (bounds, self.shapes.len() as u32)));
        self.shapes.push((shape, place));
    }
}

impl Index {
    /// Sets `places` to those that `point` is inside or on the edge of, each once.
    #[inline]
    pub fn find(&self, point: Coord, places: &mut Vec<u32>) {
        places.clear();
        let mut search = |tree: &RTree<ShapeBox>| {
            let _ = tree.locate_in_envelope_intersecting_int(AABB::from_point(rounded(point)), |entry| {
                let (shape, place) = &self.shapes[entry.data as usize];
                if shape.covers(point) {
                    places.push(*place);
                }
                ControlFlow::<()>::Continue(())
            });
        };
        search(&self.too_wide_for_grid);
        if self.grid.is_marked(point) {
            search(&self.on_grid);
        }
        places.sort_unstable();
        places.dedup();
    }
}

impl Shape {
    fn covers(&self, point: Coord) -> bool {
        match self {
            Shape::Circle { centre, radius_m } => Haversine.distance((*centre).into(), point.into()) <= *radius_m,
            Shape::Polygon(polygon) => polygon.intersects(&point),
            Shape::Intricate(edges) => edges_enclose(edges, point),
        }
    }
}

impl Grid {
    fn new(cells: u64) -> Grid {
        let bits = (cells * BITS_A_CELL).next_power_of_two().clamp(64, MAX_GRID_BITS);
        Grid { words: vec![0; (bits / 64) as usize], shift: 64 - bits.ilog2() }
    }

    fn mark(&mut self, bounds: &Rect) {
        let ((west, south), (east, north)) = (cell(bounds.min()), cell(bounds.max()));
        for cell in (west..=east).flat_map(|x| (south..=north).map(move |y| (x, y))) {
            let bit = self.bit(cell);
            self.words[bit / 64] |= 1 << (bit % 64);
        }
    }

    #[inline]
    fn is_marked(&self, point: Coord) -> bool {
        let bit = self.bit(cell(point));
        (self.words[bit / 64] >> (bit % 64)) & 1 == 1
    }

    #[inline]
    fn bit(&self, (x, y): (u32, u32)) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        (((u64::from(x) << 32) | u64::from(y)).wrapping_mul(GOLDEN_RATIO) >> self.shift) as usize
    }
}

/// Counts the edges that a ray to the east crosses. geo's `IntervalTreeMultiPolygon` does this job, but is wrong for
/// points that are level with a corner.
fn edges_enclose(edges: &RTree<Line>, point: Coord) -> bool {
    let mut inside = false;
    for edge in edges.locate_in_envelope_intersecting(AABB::from_corners(point.into(), (180.0, point.y).into())) {
        if edge.intersects(&point) {
            return true;
        }
        let (low, high) = if edge.start.y < edge.end.y { (edge.start, edge.end) } else { (edge.end, edge.start) };
        inside ^= point.y < high.y && RobustKernel::orient2d(low, high, point) == Orientation::CounterClockwise;
    }
    inside
}

#[inline]
fn cell(point: Coord) -> (u32, u32) {
    (((point.x + 180.0) * CELLS_A_DEGREE) as u32, ((point.y + 90.0) * CELLS_A_DEGREE) as u32)
}

fn cells_touched(bounds: &Rect) -> u64 {
    let ((west, south), (east, north)) = (cell(bounds.min()), cell(bounds.max()));
    u64::from(east - west + 1) * u64::from(north - south + 1)
}

#[inline]
fn rounded(point: Coord) -> [f32; 2] {
    [point.x as f32, point.y as f32]
}

fn tree(boxes: Vec<(Rect, u32)>) -> RTree<ShapeBox> {
    let rectangle = |bounds: Rect| Rectangle::from_corners(rounded(bounds.min()), rounded(bounds.max()));
    RTree::bulk_load(boxes.into_iter().map(|(bounds, shape)| ShapeBox::new(rectangle(bounds), shape)).collect())
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use geo::{Destination, LineString, Point};

    use super::*;

    fn found(index: &Index, point: impl Into<Coord>) -> Vec<u32> {
        let mut places = vec![];
        index.find(point.into(), &mut places);
        places
    }

    #[test]
    fn a_circle_is_round_at_any_latitude_and_over_the_antimeridian_and_pole() {
        for centre in [(-122.4, 37.8), (179.9999, 52.0), (-180.0, 0.0), (-62.3, 82.5), (10.0, 89.9999)] {
            for radius_m in [5.0, 100.0, 30_000.0, 2_000_000.0] {
                let mut shapes = Shapes::default();
                shapes.add_circle(7, centre.into(), radius_m);
                let index = shapes.index();
                for bearing in (0..360).step_by(5) {
                    let at = |share| Haversine.destination(Point::from(centre), f64::from(bearing), radius_m * share);
                    assert_eq!(found(&index, at(0.99)), [7], "{centre:?} {radius_m} {bearing}");
                    assert!(found(&index, at(1.01)).is_empty(), "{centre:?} {radius_m} {bearing}");
                }
            }
        }
    }

    #[test]
    fn the_index_agrees_with_testing_every_polygon() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut star = |centre: Coord, size: f64, corners: u32| -> LineString {
            let corner = |n| {
                let (sin, cos) = (TAU * f64::from(n) / f64::from(corners)).sin_cos();
                centre + Coord { x: cos, y: sin } * size * (1.0 + random.f64())
            };
            (0..corners).map(corner).collect()
        };
        let polygons: Vec<Polygon> = (0..36)
            .map(|n| {
                let centre = Coord { x: -74.0 + f64::from(n % 6) * 0.004, y: 40.0 + f64::from(n / 6) * 0.004 };
                let (size, corners) = ([0.0005, 0.002, 0.01][n as usize % 3], [5, 12, 16, 120][n as usize % 4]);
                Polygon::new(star(centre, size, corners), vec![star(centre, size / 4.0, corners)])
            })
            .collect();
        let mut shapes = Shapes::default();
        polygons.iter().zip(0..).for_each(|(polygon, place)| shapes.add_polygon(place, polygon.clone()));
        let index = shapes.index();
        // Corners, and points level with one, are where a crossing count goes wrong.
        for corner in polygons.iter().flat_map(|polygon| polygon.coords_iter()).step_by(3) {
            let mut step = || (random.f64() - 0.5) * 0.004;
            for point in [corner, corner + (step(), 0.0).into(), corner + (step(), step()).into()] {
                let expected: Vec<u32> = (0..36).filter(|&n| polygons[n as usize].intersects(&point)).collect();
                assert_eq!(found(&index, point), expected, "{point:?}");
            }
        }
    }
}
