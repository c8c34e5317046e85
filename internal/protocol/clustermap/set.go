package clustermap

// Set is a bit for each partition. One that is too short lacks the rest.
type Set []byte

// NewSet returns an empty set with room for so many partitions.
func NewSet(partitions int) Set { return make(Set, (partitions+7)/8) }

// Add needs a set with room.
func (s Set) Add(number int) { s[number/8] |= 1 << (number % 8) }

// Has reports whether a partition is in the set.
func (s Set) Has(number int) bool { return number/8 < len(s) && s[number/8]&(1<<(number%8)) != 0 }
