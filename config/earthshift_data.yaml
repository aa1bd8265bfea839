# EarthShift's data sets (arXiv:2605.29330) as sources and tasks. The last six are test sets only.
# On its own this study runs the baselines; `earthshift` adds the shifts and encoders. See docs/datasets.md.
description: >-
  EarthShift's data sets. RESISC45 and DeepGlobe are for non-commercial use only.

sources:
  # Cheng, Han and Lu, 2017; CC BY-NC-SA 4.0
  resisc45: {kind: dataset, name: resisc45}
  # Yang and Newsam, 2010; public domain
  ucmerced: {kind: dataset, name: ucmerced}
  # Kerner et al., 2024; CC BY-SA 4.0
  ftw: {kind: dataset, name: ftw}
  # Helber et al., 2019, through GEO-Bench; MIT
  eurosat: {kind: dataset, name: eurosat}
  # Clasen et al., 2024, through GEO-Bench-2; CDLA-Permissive 1.0
  bigearthnet: {kind: dataset, name: bigearthnet}
  # Bonafilia et al., 2020; open access
  sen1floods11: {kind: dataset, name: sen1floods11}
  # Demir et al., 2018; non-commercial research and education. Downloaded by hand.
  deepglobe: {kind: dataset, name: deepglobe}
  # IEEE GRSS Data Fusion Contest 2022; IGN licence ouverte. Downloaded by hand.
  dfc2022: {kind: dataset, name: dfc2022}

tasks:
  resisc45:
    source: resisc45
    description: Scenes at 0.2 to 30 m a pixel, in the 19 classes that UC Merced shares.
    classes:
      [airplane, baseball_diamond, beach, chaparral, dense_residential, forest, freeway, golf_course,
       harbor, intersection, medium_residential, mobile_home_park, overpass, parking_lot, river,
       runway, sparse_residential, storage_tank, tennis_court]
  ucmerced:
    source: ucmerced
    description: Scenes at 0.3 m a pixel, in the 19 classes that RESISC45 shares.
    classes:
      airplane: airplane
      baseballdiamond: baseball_diamond
      beach: beach
      chaparral: chaparral
      denseresidential: dense_residential
      forest: forest
      freeway: freeway
      golfcourse: golf_course
      harbor: harbor
      intersection: intersection
      mediumresidential: medium_residential
      mobilehomepark: mobile_home_park
      overpass: overpass
      parkinglot: parking_lot
      river: river
      runway: runway
      sparseresidential: sparse_residential
      storagetanks: storage_tank
      tenniscourt: tennis_court
  ftw_season:
    source: ftw
    description: Fields and their boundaries in every country, in the first of two seasons.
    windows: a
    splits: by_country
    training: {epochs: 100}
  ftw_south_africa_season:
    source: ftw
    description: Fields and their boundaries in South Africa, in the first of two seasons.
    countries: [south_africa]
    windows: a
    training: {epochs: 100}
  ftw_germany_year:
    source: ftw
    description: Fields and their boundaries in Germany, trained and tested within one year.
    countries: [germany]
    splits: cut_train
    training: {epochs: 100}
  ftw_germany_denmark:
    source: ftw
    description: Fields and their boundaries in Germany, to be tested in Denmark too.
    countries: [germany]
    training: {epochs: 100}
  ftw_germany_cambodia:
    source: ftw
    description: Fields and their boundaries in Germany, to be tested in Cambodia too.
    countries: [germany]
    training: {epochs: 100}
  eurosat:
    source: eurosat
    description: Ten classes of land use, from Sentinel-2's red, green and blue.
  bigearthnet:
    source: bigearthnet
    description: Which of 19 classes of land cover are present, from ten bands of Sentinel-2.
  sen1floods11:
    source: sen1floods11
    description: Water during floods, from Sentinel-2.
    training: {epochs: 100}
  deepglobe:
    source: deepglobe
    description: Land cover in satellite photographs, in the four classes that DFC2022 shares.
    classes: {Urban land: urban, Forest land: forest, Water: water, Barren land: barren}
    training: {epochs: 100}

  ftw_season_b:
    source: ftw
    description: The test chips of ftw_season, in the second season.
    windows: b
    splits: by_country
    only: [random_test]
  ftw_south_africa_season_b:
    source: ftw
    description: The test chips of ftw_south_africa_season, in the second season.
    countries: [south_africa]
    windows: b
    only: [random_test]
  ftw_germany_test:
    source: ftw
    description: Germany's official test chips, which are of another year than its training chips.
    countries: [germany]
    only: [random_test]
  ftw_denmark:
    source: ftw
    description: Denmark's official test chips.
    countries: [denmark]
    only: [random_test]
  ftw_cambodia:
    source: ftw
    description: Cambodia's official test chips.
    countries: [cambodia]
    only: [random_test]
  dfc2022:
    source: dfc2022
    description: Land cover in aerial photographs of France; every labelled image, in all 16 classes.
    splits: all_test
