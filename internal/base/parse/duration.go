package parse

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var durationPart = regexp.MustCompile(`^(\d+(?:\.\d+)?|\.\d+)\s*([a-zµ]*)\s*`)

var durationUnits = map[time.Duration]string{
	time.Microsecond: "us µs", time.Millisecond: "ms", time.Second: "s sec secs second seconds", time.Minute: "m min mins minute minutes",
	time.Hour: "h hr hrs hour hours", 24 * time.Hour: "d day days", 7 * 24 * time.Hour: "w week weeks",
}

// Duration reads one such as "90s", "1h30m", "7 days" or "1.5h". A number alone is seconds.
func Duration(text string) (time.Duration, error) {
	bad := fmt.Errorf("%q is not a duration such as 90s, 1h30m or 7d", text)
	var total float64
	for rest, first := strings.ToLower(strings.TrimSpace(text)), true; first || rest != ""; first = false {
		m := durationPart.FindStringSubmatch(rest)
		if m == nil {
			return 0, bad
		}
		if rest = rest[len(m[0]):]; m[2] == "" && first && rest == "" {
			m[2] = "s"
		}
		var unit time.Duration
		for length, names := range durationUnits {
			if slices.Contains(strings.Fields(names), m[2]) {
				unit = length
			}
		}
		number, _ := strconv.ParseFloat(m[1], 64) // too many digits give infinity
		if total += number * float64(unit); unit == 0 || total >= math.MaxInt64 {
			return 0, bad
		}
	}
	return time.Duration(math.Round(total)), nil
}
