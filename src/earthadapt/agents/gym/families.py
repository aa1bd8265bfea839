"""The names of EO-Gym's 35 tools. Planning reads them here, without the tools' imports."""

FAMILIES = {
    "time": (
        "get_optical_image_list",
        "get_previous_optical_image",
        "get_next_optical_image",
        "get_multispectral_list",
        "get_previous_multispectral",
        "get_next_multispectral",
    ),
    "sensor": ("get_sar_from_optical", "get_optical_from_sar"),
    "space": (
        "crop_optical_or_sar_image",
        "crop_multispectral_image",
        "zoom_out_optical_image",
        "move_up_optical_image",
        "move_down_optical_image",
        "move_left_optical_image",
        "move_right_optical_image",
    ),
    "detection": (
        "get_object_bbox_by_optical_image",
        "get_object_bbox_by_sar_image",
        "get_object_bbox_by_optical_sar_image",
        "get_object_mask_by_optical_image",
        "get_road_mask_by_optical_image",
        "get_building_mask_by_optical_image",
    ),
    "spectral": (
        "compute_ndvi_by_multispectral",
        "compute_ndwi_by_multispectral",
        "compute_ndbi_by_multispectral",
        "compute_ndsi_by_multispectral",
        "compute_vegetation_mask_by_multispectral",
        "compute_water_mask_by_multispectral",
        "compute_urban_mask_by_multispectral",
        "theme_index_lookup",
    ),
    "compute": (
        "get_bbox_geospatial_relationship",
        "get_mask_geospatial_relationship",
        "normalize_bounding_boxes",
        "basic_calculator",
    ),
    "describe": ("analyze_optical_scene", "describe_optical_object"),
}
TOOL_NAMES = tuple(name for names in FAMILIES.values() for name in names)
