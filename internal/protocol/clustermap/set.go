package clustermap

// Set is a set of partitions, as a bitmap. Partitions beyond its length are not in it, so nil is the empty set.
type Set []byte

// NewSet returns an empty set for a map with the given number of partitions.
func NewSet(partitions int) Set { return make(Set, (partitions+7)/8) }

// Add puts a partition in the set, which must be long enough for it.
func (s Set) Add(number int) { s[number/8] |= 1 << (number % 8) }

// Has reports whether a partition is in the set.
func (s Set) Has(number int) bool { return number/8 < len(s) && s[number/8]&(1<<(number%8)) != 0 }
